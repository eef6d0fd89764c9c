"""Finds the user's source lines in the metadata of HLO instructions."""

import os

from pocketpod import hlo

_INSTALLED = tuple(f"{os.sep}{folder}{os.sep}" for folder in ("site-packages", "dist-packages"))


def is_installed(path: str) -> bool:
    return path.startswith("<frozen") or any(folder in path for folder in _INSTALLED)


def innermost(frames: list[tuple[str, int]]) -> str:
    """Returns a line such as "train.py:41", preferring the user's code to a library like Flax."""
    own = (frame for frame in frames if not is_installed(frame[0]))
    frame = next(own, frames[0] if frames else None)
    return f"{frame[0]}:{frame[1]}" if frame else ""


def line_of(instruction: hlo.Message, module: hlo.Message) -> str:
    """Returns the instruction's source line, or an empty string if it has none."""
    index, metadata = module.stack_frame_index, instruction.metadata
    frames = [(metadata.source_file, metadata.source_line)] if metadata.source_file else []
    frame_id = metadata.stack_frame_id
    while 0 < frame_id <= len(index.stack_frames):
        frame = index.stack_frames[frame_id - 1]
        location = index.file_locations[frame.file_location_id - 1]
        frames.append((index.file_names[location.file_name_id - 1], location.line))
        frame_id = frame.parent_frame_id if frame.parent_frame_id < frame_id else 0
    return innermost(frames)
