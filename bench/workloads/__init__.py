"""Six training steps, each written once over a few layers that every engine supplies its own way."""
