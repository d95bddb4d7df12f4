"""How attention multiplies f32 operands in 16 bits, and keeps their accuracy and range."""
