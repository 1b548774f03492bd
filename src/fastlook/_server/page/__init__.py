"""The page at `/`: its style and scripts are kept as files here, and served as one document."""

import base64
import hashlib
from importlib.resources import files

# Joined in this order into one module.
_SCRIPTS = "api problems status settings markdown scroll attachments camera exchange chat"


def assemble_page() -> tuple[bytes, dict[str, str]]:
    """The document and its headers. The policy lets only its own script run, and lets it call only here."""
    folder = files(__name__)
    style = (folder / "style.css").read_text("utf-8")
    script = "\n".join((folder / f"{name}.js").read_text("utf-8") for name in _SCRIPTS.split())
    page = (folder / "index.html").read_text("utf-8")
    page = page.replace("<!-- style -->", f"<style>{style}</style>")
    page = page.replace("<!-- script -->", f'<script type="module">{script}</script>')
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; img-src data: blob:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"  # no string can be parsed as HTML
    )
    headers = {
        "Content-Security-Policy": policy,
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-cache",
    }
    return page.encode(), headers


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
