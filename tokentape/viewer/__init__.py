"""The pages under /ui. They only read the store, so they serve a running gateway and a store on its own alike."""

import contextlib
import threading
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path
from typing import Any

from anyio import CapacityLimiter
from fastapi import APIRouter, FastAPI
from fastapi.responses import RedirectResponse
from fastapi.staticfiles import StaticFiles

from gateway.server.app import control_app
from gateway.server.connections import address, bind, serving
from gateway.settings import check_admin_key
from gateway.templates.model import Vocabularies
from recorder.errors import StoreError
from recorder.figures.totals import running_curves
from recorder.sources import Source, StoreFolder, source_at
from tokentape.viewer import groups, overview, search, session
from tokentape.viewer.pages import PageGuard, PageRoute, elsewhere, endpoint

_DRAIN_SECONDS = 1
_FOLLOWING_SECONDS = 10

_PAGES: dict[str, Callable[..., Any]] = {
    "": overview.overview,
    "/figures": overview.figures,
    "/time": overview.time,
    "/tasks": overview.tasks,
    "/groups": groups.groups,
    "/group": groups.group,
    "/compare": groups.compare,
    "/search": search.search,
    "/sessions/{session_id}": session.session,
    "/sessions/{session_id}/images/{digest}": session.image,
    "/sessions/{session_id}/stamp": session.stamp,
}


def mount_viewer(app: FastAPI, store: Path | Source, admin_key: str | None) -> None:
    """Add the pages for a store to an app. With an `admin_key`, a visitor has to sign in with it."""
    source, guard = StoreFolder(store) if isinstance(store, Path) else store, PageGuard(admin_key)
    app.state.vocabularies = Vocabularies(source)
    app.state.search_processes = CapacityLimiter(search.MOST_PROCESSES)
    app.mount("/ui/static", StaticFiles(packages=[(__name__, "static")]))
    app.add_api_route("/ui/sign-in", guard.sign_in, methods=["POST"], include_in_schema=False)
    app.add_api_route("/", lambda: RedirectResponse("/ui"), include_in_schema=False)
    router = APIRouter(prefix="/ui", include_in_schema=False, route_class=PageRoute)
    for path, page in _PAGES.items():
        router.get(path)(endpoint(page, source, guard))
    router.post("/tags")(endpoint(search.change_tags, source, guard))
    router.get("/{rest:path}")(elsewhere)
    app.include_router(router)


def keep_figures_ready(store: Path) -> None:
    """Add up a gateway's new sessions on a thread for as long as the process lasts, so that no page waits for that."""

    def follow() -> None:
        while True:
            with contextlib.suppress(StoreError):  # A page will tell of it.
                running_curves(StoreFolder(store)).now()
            time.sleep(_FOLLOWING_SECONDS)

    threading.Thread(target=follow, name="tokentape-figures", daemon=True).start()


@contextlib.asynccontextmanager
async def running_viewer(store: str | Path, host: str, port: int, admin_key: str | None) -> AsyncIterator[str]:
    """Serve the pages for a store or an archive without a gateway, and give their address."""
    check_admin_key(host, admin_key)
    with source_at(store) as source:
        with source.open():  # A place that holds no store is refused now, not at the first page.
            pass
        with contextlib.suppress(StoreError):  # The overview will tell of damage, and the other pages may be whole.
            running_curves(source).now()
        app = control_app(admin_key, [], partial(mount_viewer, store=source, admin_key=admin_key))
        with bind(host, port) as listener:
            async with serving(app, listener, _DRAIN_SECONDS):
                yield address(listener, host)
