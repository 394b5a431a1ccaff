"""Matrix products and attention: packing, the register tile, and how the work is cut up."""
