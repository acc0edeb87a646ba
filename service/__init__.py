"""What people and ad servers touch."""
