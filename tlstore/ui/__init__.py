"""The viewer in the browser, which `tlstore ui` runs. It uses the public API alone, and needs the `ui` extra."""
