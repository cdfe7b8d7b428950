//! A plugin's table, in either version that this crate drives.

use braid_abi::{v8, v12};

#[derive(Clone, Copy)]
pub enum Table {
    V8(&'static v8::Table),
    V12(&'static v12::Table),
}

/// Evaluates the same expression for whichever version a table has.
macro_rules! on_table {
    ($table:expr, $name:ident => $body:expr) => {
        match $table {
            $crate::Table::V8($name) => $body,
            $crate::Table::V12($name) => $body,
        }
    };
}
pub(crate) use on_table;
