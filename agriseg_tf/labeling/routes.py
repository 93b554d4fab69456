"""Map the API's requests to a `LabelingSession`. Frames are addressed by key, so no request contains a file path."""

import json
import re
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, NamedTuple

import msgspec
import numpy as np

from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.labeling.class_editing import ClassListChange, describe_class_settings
from agriseg_tf.labeling.edits import LabelEdit
from agriseg_tf.labeling.frame_records import FrameRecord
from agriseg_tf.labeling.previews import encode_jpeg
from agriseg_tf.labeling.session import LabelingSession, StaleVersionError

BINARY_CONTENT_TYPE = "application/octet-stream"


class ApiRequest(NamedTuple):
    """A request whose `path` has no access token. `read_body` may raise `UsageError`."""

    method: str
    path: str
    query: dict[str, str]
    read_body: Callable[[], bytes]

    def parse_integer(self, name: str) -> int:
        """Return the query parameter `name`, or 0 if it is absent. Raises `UsageError` if it is not a number."""
        if not re.fullmatch("[0-9]{1,16}", text := self.query.get(name, "0")):
            raise UsageError(f"`{name}` must be a non-negative integer.")
        return int(text)


class ApiResponse(NamedTuple):
    """A response. `metadata` is sent as JSON in a header, beside a binary body."""

    body: bytes
    content_type: str = BINARY_CONTENT_TYPE
    metadata: dict[str, Any] | None = None
    status: HTTPStatus = HTTPStatus.OK

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> ApiResponse:
        return cls(json.dumps(content).encode(), "application/json")

    @classmethod
    def from_image(cls, image: np.ndarray) -> ApiResponse:
        return cls(encode_jpeg(image), "image/jpeg")

    @classmethod
    def from_error(cls, status: HTTPStatus, message: object) -> ApiResponse:
        return cls(str(message).encode(errors="replace"), "text/plain; charset=utf-8", status=status)


def handle_api_request(session: LabelingSession, request: ApiRequest) -> ApiResponse:
    """Run `request` on `session`, and return its result or its error as a response."""
    try:
        session.reload_store(request.query.get("version"))
        return _route_request(session, request)
    except (UsageError, msgspec.DecodeError) as error:
        return ApiResponse.from_error(HTTPStatus.BAD_REQUEST, error)
    except StaleVersionError as error:
        return ApiResponse.from_error(HTTPStatus.CONFLICT, error)
    except DataError as error:
        return ApiResponse.from_error(HTTPStatus.UNPROCESSABLE_ENTITY, error)
    except OSError as error:
        return ApiResponse.from_error(HTTPStatus.INSUFFICIENT_STORAGE, f"{error.filename}: {error.strerror}.")


def _route_request(session: LabelingSession, request: ApiRequest) -> ApiResponse:
    match request.method, *request.path.split("/"):
        case "GET", "api", "dataset":
            return ApiResponse.from_json(session.describe_dataset())
        case "GET", "api", "version":
            return ApiResponse.from_json({"version": session.store.version})
        case "GET", "api", "classes":
            return ApiResponse.from_json(describe_class_settings(session.store))
        case "POST", "api", "classes":
            change = msgspec.json.decode(request.read_body().decode(errors="replace"), type=ClassListChange)
            session.change_classes(change, request.query.get("version"))
            return ApiResponse.from_json({})
        case "POST", "api", "new-class":
            session.add_class(request.read_body().decode(errors="replace"))
            return ApiResponse.from_json({})
        case "GET", "api", "learner":
            return ApiResponse.from_json(session.learner.get_status())
        case "GET", "api", "unfinished-frames":
            return ApiResponse.from_json({"frames": session.learner.list_unfinished_frames()})
        case "GET", "api", "answers":
            return ApiResponse.from_json(session.learner.list_answers())
        case "POST", "api", "query":
            query = session.pop_query()
            return ApiResponse.from_json({"query": query._asdict() if query else None})
        case _, "api", "frames", key, resource if key in session.store.frames:
            return _route_frame_request(session, session.store.frames[key], resource, request)
    return ApiResponse.from_error(HTTPStatus.NOT_FOUND, "The dataset has no such frame or resource.")


def _route_frame_request(
    session: LabelingSession, frame: FrameRecord, resource: str, request: ApiRequest
) -> ApiResponse:
    match request.method, resource:
        case "GET", "image":
            return ApiResponse.from_image(session.read_image(frame))
        case "GET", "preview":
            return ApiResponse.from_image(session.learner.render_preview(frame))
        case "GET", "thumbnail":
            y, x = request.parse_integer("y"), request.parse_integer("x")
            return ApiResponse.from_image(session.render_thumbnail(frame, y, x))
        case "GET", "regions":
            return ApiResponse(session.compute_regions(frame, request.parse_integer("count")))
        case "GET", "original":
            return ApiResponse(session.read_original_labels(frame))
        case "GET", "labels" | "proposal":
            body, metadata = (
                session.read_labels(frame) if resource == "labels" else session.propose_labels(frame)
            )
            return ApiResponse(body, metadata=metadata)
        case "GET", "status":
            return ApiResponse.from_json(session.get_frame_status(frame))
        case "GET", "checksum":
            return ApiResponse.from_json({"checksum": session.compute_mask_checksum(frame)})
        case "POST", "paint" | "replace":
            timestamp = request.parse_integer("time") or time.time_ns() // 1000
            edit = LabelEdit(
                timestamp, request.read_body(), resource == "replace", request.parse_integer("undoes")
            )
            return ApiResponse.from_json(session.save_edit(frame, edit, request.query.get("version")))
    return ApiResponse.from_error(
        HTTPStatus.NOT_FOUND, f"A frame does not support {request.method} {resource}."
    )
