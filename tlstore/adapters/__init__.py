"""Drop-in stores for agent frameworks, a module each. `import tlstore` loads none of them."""
