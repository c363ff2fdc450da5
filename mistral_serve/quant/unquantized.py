"""Weights that are stored as their values."""

from mistral_serve.quant.base import Dense, Matrix, Tensors, WeightFormat


class Unquantized(WeightFormat):
    name, title, named_by = "none", "none", ("quant_method", "none")

    def owns(self, key: str, tensors: Tensors) -> bool:
        return True

    def read(self, key: str, tensors: Tensors) -> Matrix:
        values = tensors[key]
        if values.is_floating_point() and values.itemsize == 1:
            raise ValueError("it is in 8 bits, and has no scale")
        return Dense(values)
