"""What `gpucache doctor` tries. A check returns what it found, or raises."""
