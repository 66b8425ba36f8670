//! Reads JSON that was refused once more, with an error that keeps its parts.
//!
//! `serde_json` makes text of an error at once, in Rust's words, and quotes the value, which may be
//! a secret.

use std::fmt;

use serde::de::{
    self, Deserializer, Expected, IntoDeserializer, Unexpected, Visitor,
    value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer},
};
use serde_json::Value;

#[derive(Debug, thiserror::Error)]
pub enum Mismatch {
    #[error("unknown field")]
    UnknownField {
        given: String,
        known: &'static [&'static str],
    },
    #[error("invalid type: {found}, expected a list")]
    NotAList { found: &'static str },
    #[error("invalid type: {found}, expected {expected}")]
    Type {
        found: &'static str,
        expected: String,
    },
    #[error("{0} is not a whole number from {1} to {2}")]
    Range(serde_json::Number, i64, u64),
    #[error("{0}")]
    Other(String),
}

impl de::Error for Mismatch {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::Other(message.to_string())
    }

    fn unknown_field(given: &str, known: &'static [&'static str]) -> Self {
        let given = given.into();
        Self::UnknownField { given, known }
    }

    fn invalid_type(found: Unexpected, expected: &dyn Expected) -> Self {
        let found = match found {
            Unexpected::Bool(_) => "boolean",
            Unexpected::Unsigned(_) | Unexpected::Signed(_) | Unexpected::Float(_) => "number",
            Unexpected::Seq => "list",
            Unexpected::Map => "object",
            Unexpected::Unit => "null",
            _ => "string",
        };
        let expected = expected.to_string();
        Self::Type { found, expected }
    }
}

#[derive(Clone, Copy)]
pub struct Reader<'a>(pub &'a Value);

impl Reader<'_> {
    fn kind(self) -> &'static str {
        match self.0 {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(_) => "number",
            Value::String(_) => "string",
            Value::Array(_) => "list",
            Value::Object(_) => "object",
        }
    }

    fn require(self, holds: bool, expected: &str) -> Result<Self, Mismatch> {
        holds.then_some(self).ok_or_else(|| Mismatch::Type {
            found: self.kind(),
            expected: expected.into(),
        })
    }

    fn whole(self, least: i64, most: u64) -> Result<Self, Mismatch> {
        let fits = |number: i128| (least.into()..=most.into()).contains(&number);
        match self.0 {
            Value::Number(number) if !number.as_i128().is_some_and(fits) => {
                Err(Mismatch::Range(number.clone(), least, most))
            }
            value => self.require(value.is_number(), "a whole number"),
        }
    }
}

impl<'de> IntoDeserializer<'de, Mismatch> for Reader<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

fn entries<'a>(
    fields: &'a serde_json::Map<String, Value>,
) -> MapDeserializer<'a, impl Iterator<Item = (&'a str, Reader<'a>)>, Mismatch> {
    MapDeserializer::new((fields.iter()).map(|(name, value)| (name.as_str(), Reader(value))))
}

macro_rules! whole_numbers {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
            self.whole(<$type>::MIN as i64, <$type>::MAX as u64)?.deserialize_any(visitor)
        }
    )*};
}

macro_rules! of_one_kind {
    ($($method:ident: $test:ident, $expected:literal;)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
            self.require(self.0.$test(), $expected)?.deserialize_any(visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for Reader<'de> {
    type Error = Mismatch;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match self.0 {
            Value::Null => visitor.visit_unit(),
            Value::Bool(value) => visitor.visit_bool(*value),
            Value::Number(number) => match (number.as_u64(), number.as_i64()) {
                (Some(number), _) => visitor.visit_u64(number),
                (_, Some(number)) => visitor.visit_i64(number),
                _ => visitor.visit_f64(number.as_f64().unwrap_or(f64::NAN)),
            },
            Value::String(text) => visitor.visit_borrowed_str(text),
            Value::Array(items) => {
                SeqDeserializer::new(items.iter().map(Reader)).deserialize_any(visitor)
            }
            Value::Object(fields) => entries(fields).deserialize_any(visitor),
        }
    }

    whole_numbers!(
        deserialize_u8: u8, deserialize_u16: u16, deserialize_u32: u32, deserialize_u64: u64,
        deserialize_i32: i32, deserialize_i64: i64
    );

    of_one_kind! {
        deserialize_bool: is_boolean, "true or false";
        deserialize_str: is_string, "a string";
        deserialize_string: is_string, "a string";
        deserialize_map: is_object, "an object";
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match self.0 {
            Value::Array(_) => self.deserialize_any(visitor),
            _ => Err(Mismatch::NotAList { found: self.kind() }),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match self.0 {
            Value::Null => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        self.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        match self.0 {
            Value::Object(fields) => {
                visitor.visit_enum(MapAccessDeserializer::new(entries(fields)))
            }
            Value::String(name) => visitor.visit_enum(name.as_str().into_deserializer()),
            _ => Err(Mismatch::Type {
                found: self.kind(),
                expected: variants.join(" or "),
            }),
        }
    }

    serde::forward_to_deserialize_any! {
        i8 i16 f32 f64 char bytes byte_buf unit unit_struct tuple tuple_struct identifier ignored_any
    }
}
