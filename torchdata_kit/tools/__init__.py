"""Jobs around the datasets: merges, image pairs, checking and plotting."""
