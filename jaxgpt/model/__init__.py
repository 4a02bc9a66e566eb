"""The one model: parameter specs and init, the forward pass and its interchangeable parts."""
