"""The values of `train.precision`, for code that must not load the engine or PyTorch yet."""

PRECISIONS = ("auto", "fastest", "fp32", "bf16", "fp8")
