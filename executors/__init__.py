"""What a domain, a program and a scene are, and how programs run on scenes."""
