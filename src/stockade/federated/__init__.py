"""Training across clients, some of them hostile."""
