//! The types that collectives carry, and the ways to reduce them.

use std::any::TypeId;
use std::fmt;

use bytemuck::{CheckedBitPattern, NoUninit};
use half::{bf16, f16};

/// Data that a collective can move: any [`bytemuck::Pod`] type, and checked ones such as `bool`.
pub trait Plain: NoUninit + CheckedBitPattern + Send + Sync {}

impl<T: NoUninit + CheckedBitPattern + Send + Sync> Plain for T {}

/// A type that a collective can reduce. [`DType`] lists them.
pub trait Element: Plain + Default + PartialEq + fmt::Debug + sealed::Sealed {
    /// This type as a value.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($variant:ident: $type:ident),*) => {
        /// An [`Element`] type as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($type), "`")] $variant),*
        }

        impl DType {
            /// Every element type.
            pub const ALL: [Self; 11] = [$(Self::$variant),*];

            /// Bytes in one element.
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => size_of::<$type>()),* }
            }

            /// The type's name in Rust.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => stringify!($type)),* }
            }

            #[inline]
            pub(crate) fn of<T: 'static>() -> Option<Self> {
                $(if TypeId::of::<T>() == TypeId::of::<$type>() {
                    return Some(Self::$variant);
                })*
                None
            }
        }

        $(impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$variant;
        })*
    };
}

elements!(
    F16: f16, Bf16: bf16, F32: f32, F64: f64, I8: i8, U8: u8, I32: i32, U32: u32, I64: i64,
    U64: u64, Bool: bool
);

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// How the ranks' values become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReduceOp {
    /// The sum. Integers wrap; for `bool` it is OR.
    Sum,
    /// The product. Integers wrap; for `bool` it is AND.
    Product,
    /// The least value. NaN wins; for `bool` it is AND.
    Min,
    /// The greatest value. NaN wins; for `bool` it is OR.
    Max,
    /// The mean, which never overflows where it fits. Integers truncate; `bool` is refused.
    Avg,
}

impl ReduceOp {
    /// Every operation.
    pub const ALL: [Self; 5] = [Self::Sum, Self::Product, Self::Min, Self::Max, Self::Avg];

    /// The name in lower case, as errors show it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
            Self::Avg => "avg",
        }
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
