"""Which nodes share a switch, which ranks go where, and which cores a rank runs on."""
