"""One model on several processes, each with a share of the table and a copy of the network."""
