"""Field types shared by the sections of the scene schema."""

from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
)

T = TypeVar("T")


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        validate_default=True,
    )


def _coerce_to_range(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value, value
    if len(value) != 2:
        raise ValueError(f"got {len(value)} values; expected a number, or a range such as [1, 3]")
    return value


def _validate_range_order(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"expected a range from low to high: write [{bounds[1]:g}, {bounds[0]:g}]")
    return bounds


class _NumberOrPair:
    """Extends a range's JSON schema to accept a single number."""

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: GetJsonSchemaHandler) -> Any:
        pair = handler(core_schema)
        return {"anyOf": [pair["prefixItems"][0], pair]}


# A constant, or [low, high] to sample uniformly.
Range = Annotated[
    tuple[T, T],
    BeforeValidator(_coerce_to_range),
    AfterValidator(_validate_range_order),
    _NumberOrPair(),
]

UnitInterval = Annotated[float, Field(ge=0, le=1)]
Coordinate = Annotated[float, Field(ge=-10_000, le=10_000)]
Length = Annotated[float, Field(gt=0, le=10_000)]
Angle = Annotated[float, Field(ge=-720, le=720)]
Point = tuple[Coordinate, Coordinate, Coordinate]
FilePath = Annotated[str, Field(min_length=1), AfterValidator(lambda path: path.replace("\\", "/"))]
