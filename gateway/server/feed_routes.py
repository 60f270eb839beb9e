"""The routes with which a trainer takes groups from a feed, and a producer begins them."""

from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request

from gateway.feeds.calls import FEED_NAME, Begun, Commit, FeedSettings, FeedState, GroupName, NewGroup, Take, Taken
from gateway.feeds.feeds import Feeds
from gateway.feeds.log import GroupLog
from gateway.options import NewSession
from gateway.server.bodies import body_of, takes
from gateway.server.session_routes import Owner

_Name = Annotated[str, Path(pattern=FEED_NAME)]


def feed_routes(feeds: Feeds, session_defaults: Mapping[str, Any]) -> APIRouter:
    """The routes under `/feeds` and `/groups`, of a single gateway or of a front."""
    router = APIRouter()
    usual = NewSession.over(session_defaults, {})
    group_defaults = {"split": usual.split, "idle_timeout": usual.idle_timeout}

    @router.post("/feeds/{name}/take", openapi_extra=takes(Take))
    async def take(name: _Name, http: Request) -> Taken:
        return await feeds.take(name, await body_of(http, Take), http.is_disconnected)

    @router.post("/feeds/{name}/commit", openapi_extra=takes(Commit))
    async def commit(name: _Name, http: Request) -> FeedState:
        asked = await body_of(http, Commit)
        return await feeds.commit(name, asked.position)

    @router.put("/feeds/{name}", openapi_extra=takes(FeedSettings))
    async def configure_feed(name: _Name, http: Request) -> FeedState:
        return await feeds.configure(name, await body_of(http, FeedSettings))

    @router.get("/feeds/{name}")
    async def get_feed(name: _Name) -> FeedState:
        return await feeds.state(name)

    @router.delete("/feeds/{name}")
    async def delete_feed(name: _Name) -> FeedState:
        return await feeds.delete(name)

    @router.post("/groups", openapi_extra=takes(NewGroup))
    async def begin_group(http: Request, owner: Owner = None) -> Begun:
        given = await body_of(http, NewGroup)
        new = given.model_copy(update=group_defaults | given.model_dump(exclude_unset=True))
        return Begun(begun=await feeds.begin_group(new, owner, http.is_disconnected))

    @router.post("/groups/close", status_code=204, openapi_extra=takes(GroupName))
    async def close_group(http: Request) -> None:
        await feeds.close_group(await body_of(http, GroupName))

    return router


def log_routes(log: GroupLog) -> APIRouter:
    """A replica's log, for its front: each method is a route under `/log`. They are no part of the public API."""
    router = APIRouter(include_in_schema=False)
    reading = (log.state, log.read, log.wait, log.has_group)
    writing = (log.save_feed, log.delete_feed, log.note_skips, log.begin_group, log.close_group)
    for method in (*reading, *writing):
        router.add_api_route(f"/log/{method.__name__}", method, methods=["POST"])
    return router
