"""Getting images into the store: pulling, unpacking and building them. docs/images.md has the rules."""
