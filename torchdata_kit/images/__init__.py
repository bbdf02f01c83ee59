"""Pack InstructPix2Pix image pairs into TSV shards, and read them back."""
