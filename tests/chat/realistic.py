"""Schemas of the kinds that people write by hand, or get from Pydantic and zod."""

import datetime
import enum
import uuid
from typing import Annotated, Literal

from pydantic import BaseModel, Field


def record(optional=(), **fields):
    required = [name for name in fields if name not in optional]
    return {"type": "object", "properties": fields, "required": required}


def text(longest=16, **more):
    return {"type": "string", "maxLength": longest, **more}


def matching(pattern):
    return {"type": "string", "pattern": pattern}


def formatted(name):
    return {"type": "string", "format": name}


def whole(low, high):
    return {"type": "integer", "minimum": low, "maximum": high}


def several(items, low=0, high=3):
    return {"type": "array", "items": items, "minItems": low, "maxItems": high}


def among(*values):
    return {"enum": list(values)}


BOOLEAN, NULL = {"type": "boolean"}, {"type": "null"}
MONEY = {"type": "number", "minimum": 0, "maximum": 10000}
Short = Annotated[str, Field(max_length=12)]


class Priority(enum.Enum):
    LOW = "low"
    HIGH = "high"


class Ticket(BaseModel):
    title: Short
    priority: Priority = Field(description="How urgent it is")
    assignee: Short | None = None


class Card(BaseModel):
    kind: Literal["card"]
    last_four: str = Field(pattern=r"^\d{4}$")


class Cash(BaseModel):
    kind: Literal["cash"]
    change: int = Field(ge=0, lt=100)


class Payment(BaseModel):
    method: Card | Cash = Field(discriminator="kind")


class Section(BaseModel):
    heading: Short
    sections: list["Section"] = Field(max_length=1)


class Booking(BaseModel):
    reference: uuid.UUID
    arrives: datetime.date
    guests: tuple[Annotated[int, Field(ge=1, le=9)], bool]


MODELS = [Ticket, Payment, Section, Booking]
ZOD = {"$schema": "http://json-schema.org/draft-07/schema#", "additionalProperties": False}

SCHEMAS = {model.__name__.lower(): model.model_json_schema() for model in MODELS} | {
    "sentiment": record(label=among("positive", "neutral", "negative"), stars=whole(1, 5)),
    "person": record(name=text(minLength=1), age=whole(0, 120), nickname=text(), optional=["nickname"]),
    "address": record(street=text(), zip=matching(r"^\d{5}(-\d{4})?$"), country=matching("^[A-Z]{2}$")),
    "receipt": record(shop=text(), items=several(record(name=text(8), price=MONEY), 1, 2), total=MONEY),
    "invoice": record(number=matching(r"^INV-\d{6}$"), due=formatted("date"), currency=among("EUR", "USD", "GBP")),
    "contact": record(phone=matching(r"^\+[1-9]\d{7,11}$"), email=matching(r"^[a-z]{2,8}@[a-z]{2,8}\.(com|org)$")),
    "meeting": record(start=formatted("date-time") | {"maxLength": 25}, minutes=whole(15, 240) | {"multipleOf": 15}),
    "host": record(address=formatted("ipv4"), port=whole(1, 65535), secure=BOOLEAN),
    "coordinates": record(
        latitude={"type": "number", "minimum": -90, "maximum": 90},
        longitude={"type": "number", "exclusiveMinimum": -180, "maximum": 180},
    ),
    "confidence": record(score={"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}),
    "half_stars": record(rating={"type": "number", "minimum": 0.5, "maximum": 5, "multipleOf": 0.5}),
    "boxes": record(objects=several(record(label=among("cat", "dog"), box=several(whole(0, 999), 4, 4)), 1, 2)),
    "entities": several(record(text=text(10), type=among("PERSON", "PLACE", "ORG")), 1, 2),
    "tags": several(matching("^[a-z]{2,8}$"), 2, 4),
    "label": {"type": "string", "enum": ["spam", "not spam"]},
    "year": whole(1900, 2100),
    "verdict": BOOLEAN,
    "mixed_enum": record(answer=among("n/a", 0, 1.5, True, None)),
    "unicode": record(**{"città": among("Łódź", "東京", "🦒"), 'say "hi"': {"const": "a\\b\n/"}}),
    "nullable": record(middle_name=text() | {"type": ["string", "null"]}, floor={"anyOf": [whole(-3, 99), NULL]}),
    "all_optional": record(colour=matching("^#[0-9a-f]{6}$"), bold=BOOLEAN, optional=["colour", "bold"]),
    "result_or_error": {"anyOf": [record(value=whole(0, 99)), record(error=record(code=among(400, 404, 500)))]},
    "agent_step": record(
        action={
            "oneOf": [
                record(type={"const": "click"}, x=whole(0, 1920), y=whole(0, 1080)),
                record(type={"const": "type"}, keys=text(10)),
            ]
        }
    ),
    "inherited": {"allOf": [{"$ref": "#/$defs/Pet"}, record(barks=BOOLEAN)], "$defs": {"Pet": record(name=text(8))}}
    | {"maxProperties": 2},
    "shared_defs": record(origin={"$ref": "#/$defs/Airport"}, destination={"$ref": "#/$defs/Airport"})
    | {"$defs": {"Airport": record(code=matching("^[A-Z]{3}$"), terminal=whole(1, 5))}},
    "openapi": {"$ref": "#/components/schemas/User"}
    | {"components": {"schemas": {"User": record(id=whole(1, 2**63 - 1), password=text(8, format="password"))}}},
    "zod_object": record(id=formatted("uuid"), count=whole(-(2**53) + 1, 2**53 - 1)) | ZOD,
    "zod_definitions": record(state={"$ref": "#/definitions/State"})
    | {"definitions": {"State": among("on", "off")}}
    | ZOD,
    "zod_record": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": whole(0, 9)}
    | {"maxProperties": 2},
    "translations": {"type": "object", "patternProperties": {"^[a-z]{2}$": text(8)}, "additionalProperties": False}
    | {"minProperties": 1, "maxProperties": 2},
    "matrix": several(several(whole(-9, 9), 2, 2), 2, 2),
    "nested": record(order=record(customer=record(address=record(city=text(10))), gift=BOOLEAN)),
    "keywords_as_names": record(**{"not": BOOLEAN, "format": among("pdf"), "$ref": text(4), "uniqueItems": BOOLEAN}),
    "version": record(version=matching(r"^\d{1,2}\.\d{1,2}\.\d{1,2}(-(alpha|beta))?$")),
}
