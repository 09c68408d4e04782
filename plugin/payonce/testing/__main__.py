import click
import uvicorn

from .provider import Provider


@click.command()
@click.option("--port", type=click.IntRange(1, 65535), required=True)
@click.option("--events", type=click.IntRange(1), help="Text deltas in each stream.")
def main(port: int, events: int | None) -> None:
    """Serve a mock model provider on 127.0.0.1."""
    provider = Provider(record=False, caches_prompts=True)
    provider.script(events=events)
    uvicorn.run(provider, host="127.0.0.1", port=port, log_level="warning", access_log=False)


if __name__ == "__main__":
    main()
