"""How `swap` finds experts, tries them out, patches them and keeps watch over them."""
