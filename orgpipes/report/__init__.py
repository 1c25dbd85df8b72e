"""Values to text, JSON, Markdown and Mermaid. Pure, and names from outside stay text."""
