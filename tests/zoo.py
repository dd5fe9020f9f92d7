"""Architectures that `convert` is tested and timed on: name -> (build the model, make a batch of a size)."""

import timm
import torch
import torchvision
import transformers
from torch import nn


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64)):
        super().__init__()
        self.down = nn.ModuleList(self.double_conv(a, b) for a, b in zip((3, *widths), widths, strict=False))
        self.up = nn.ModuleList(self.double_conv(a + b, b) for a, b in zip(widths[::-1], widths[-2::-1], strict=False))
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def double_conv(inputs, outputs):
        first = nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
        return nn.Sequential(*first, nn.Conv2d(outputs, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU())

    def forward(self, x):
        skips = []
        for stage in self.down:
            x = stage(nn.functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for stage, skip in zip(self.up, skips[-2::-1], strict=True):
            x = stage(torch.cat([nn.functional.interpolate(x, scale_factor=2), skip], 1))
        return self.head(x)


def pictures(size, key=None):
    def batch(count):
        x = torch.randn(count, 3, size, size)
        return (x,) if key is None else {key: x}

    return batch


def scenes(count):
    target = {"boxes": torch.tensor([[5.0, 8.0, 40.0, 50.0]]), "labels": torch.tensor([1])}
    return list(torch.rand(count, 3, 64, 64)), [dict(target) for _ in range(count)]


def vision(name, size=64, **options):
    return lambda: torchvision.models.get_model(name, **options), pictures(size)


def from_timm(name, size=64, **options):
    return lambda: timm.create_model(name, **options), pictures(size)


def from_config(name, batch, **options):
    return lambda: getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**options)), batch


def pretrained(name):
    return lambda: transformers.AutoModel.from_pretrained(name), pictures(64, "pixel_values")


SMALL = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 1024}
DETECTION = {
    "weights_backbone": None,
    "min_size": 64,
    "max_size": 64,
    "num_classes": 3,
    "rpn_post_nms_top_n_train": 16,
    "rpn_post_nms_top_n_test": 16,
}
ZOO = {
    "resnet18": vision("resnet18"),
    "resnet50": vision("resnet50"),
    "resnext50": vision("resnext50_32x4d"),
    "densenet121": vision("densenet121"),
    "mobilenet_v2": vision("mobilenet_v2"),
    "mobilenet_v3": vision("mobilenet_v3_small"),
    "efficientnet_b0": vision("efficientnet_b0"),
    "inception_v3": vision("inception_v3", 107, aux_logits=False, init_weights=False),
    "googlenet": vision("googlenet", init_weights=False),
    "regnet_y": vision("regnet_y_400mf"),
    "shufflenet_v2": vision("shufflenet_v2_x0_5"),
    "mnasnet": vision("mnasnet0_5"),
    "convnext": vision("convnext_tiny"),
    "deeplab_v3": vision("deeplabv3_mobilenet_v3_large", weights_backbone=None),
    "faster_rcnn": (vision("fasterrcnn_mobilenet_v3_large_fpn", **DETECTION)[0], scenes),
    "video_resnet": (vision("r3d_18")[0], lambda count: (torch.randn(count, 3, 4, 32, 32),)),
    "unet": (UNet, pictures(32)),
    "timm_seresnet": from_timm("seresnet18", drop_path_rate=0.1),
    "timm_efficientnet": from_timm("tf_efficientnetv2_b0"),
    "timm_resnetv2_gn": from_timm("resnetv2_50d_gn"),
    "timm_convnext": from_timm("convnext_atto"),
    "timm_mobilevit": from_timm("mobilevit_xxs"),
    "timm_vit": from_timm("vit_tiny_patch16_224", img_size=64),
    "hf_resnet": from_config("ResNet", pictures(64), depths=[1, 2, 1, 1], hidden_sizes=[64, 128, 256, 512]),
    "hf_mobilenet_v2": from_config("MobileNetV2", pictures(64)),
    "bert": from_config("Bert", lambda count: (torch.randint(100, (count, 32)),), vocab_size=100, **SMALL),
    "wav2vec2_conformer": from_config(
        "Wav2Vec2Conformer",
        lambda count: (torch.randn(count, 4000),),
        conv_dim=[64] * 7,
        apply_spec_augment=False,
        layerdrop=0,
        **SMALL,
    ),
    "microsoft/resnet-50": pretrained("microsoft/resnet-50"),
    "facebook/detr-resnet-50": pretrained("facebook/detr-resnet-50"),
}
