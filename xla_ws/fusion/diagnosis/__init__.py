"""Makes a reason true of one program: names what is at fault, and advises only what works."""
