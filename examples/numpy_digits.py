"""A small network with BatchNorm, trained on handwritten digits with NumPy alone.

scikit-learn only supplies the images.
"""

import numpy as np
from sklearn.datasets import load_digits

from normkit.numpy import BatchNorm1D

rng = np.random.default_rng(0)
x, y = load_digits(return_X_y=True)
held_out, training = np.split(rng.permutation(len(x)), [389])

first, second = rng.normal(0, 0.1, (64, 128)), rng.normal(0, 0.1, (128, 10))
norm = BatchNorm1D(128)

for _ in range(10):
    for rows in rng.permutation(training).reshape(-1, 32):
        hidden = norm(x[rows] @ first, activation="relu")
        logits = hidden @ second

        # The gradient of the cross-entropy: the predicted probabilities, less 1 for the right digit.
        dlogits = np.exp(logits - logits.max(1, keepdims=True))
        dlogits /= dlogits.sum(1, keepdims=True)
        dlogits[np.arange(len(rows)), y[rows]] -= 1
        dlogits /= len(rows)

        first -= 0.2 * x[rows].T @ norm.backward(dlogits @ second.T)
        second -= 0.2 * hidden.T @ dlogits
        norm.gamma -= 0.2 * norm.grad_gamma
        norm.beta -= 0.2 * norm.grad_beta

predictions = (norm.eval()(x[held_out] @ first, activation="relu") @ second).argmax(1)
print(f"held-out accuracy: {np.mean(predictions == y[held_out]):.1%}")
