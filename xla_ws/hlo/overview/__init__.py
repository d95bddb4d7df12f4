"""What the report shows of a whole module: its outline, and a census of its products."""
