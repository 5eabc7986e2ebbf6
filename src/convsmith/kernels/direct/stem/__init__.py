"""The stem family: tensor cores for few channels, few filters or narrow groups."""
