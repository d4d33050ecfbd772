"""What the evaluator has Python do: build a network, describe it as ONNX, and run it.

The evaluator carries a copy of this package, so it works with any Python. Import nothing else of dawnwatch here.
"""
