"""Reading users' text files and turning them into token files. The tools' parts, not yet an API."""

__all__: list[str] = []
