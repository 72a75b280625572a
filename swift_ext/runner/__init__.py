"""The one way to put planned rows through a model. Training, scoring and chat all call it. It imports no ms-swift."""
