//! Instructions that touch only registers.

use std::array;

use anyhow::{Result, ensure};

use super::operands::{Address, Operands};
use super::{Action, Type, unknown};
use crate::ptx::frame::{Threads, WARP_SIZE};
use crate::ptx::syntax::Operand;

pub fn action(opcode: &[&str], operands: &mut Operands) -> Result<Action> {
    let float = |bits: u64| f32::from_bits(bits as u32);
    match *opcode {
        [name, "pred"] => logic(name, operands),
        ["mov", kind] => movement(Type::named(kind)?, operands),
        ["selp", _] => select(operands),
        ["setp", relation, kind] => comparison(relation, Type::integer(kind)?, operands),
        ["cvt", to, from] => {
            let (to, from) = (Type::integer(to)?, Type::integer(from)?);
            map(operands, move |[a]| to.extend(from.extend(a)))
        }
        ["add", "f32"] => map(operands, move |[a, b]| {
            (float(a) + float(b)).to_bits().into()
        }),
        [ref name @ .., kind] => integer(name, Type::integer(kind)?, operands),
        [] => unknown(),
    }
}

fn integer(name: &[&str], kind: Type, operands: &mut Operands) -> Result<Action> {
    let Type { bits, mask, sign } = kind;
    let zeros = move |a: u64| u64::from((a & mask).leading_zeros() + bits - 64);
    let product = move |a, b| kind.extend(a).wrapping_mul(kind.extend(b));
    let high = move |a, b| (kind.exact(a).wrapping_mul(kind.exact(b)) >> bits) as u64;
    // A field's position and length are each given in a byte.
    let field = |start: u64, length: u64| {
        let ones = !u64::MAX.unbounded_shl(length as u8 as u32);
        (ones, start as u8 as u32)
    };
    let pair = |low: u64, high: u64| high << 32 | low & 0xffff_ffff;
    match *name {
        ["add"] => map(operands, |[a, b]| a.wrapping_add(b)),
        ["sub"] => map(operands, |[a, b]| a.wrapping_sub(b)),
        ["neg"] => map(operands, |[a]| a.wrapping_neg()),
        ["abs"] => map(operands, move |[a]| kind.exact(a).unsigned_abs() as u64),
        ["min"] => map(operands, move |[a, b]| {
            kind.rank(a).min(kind.rank(b)) ^ sign
        }),
        ["max"] => map(operands, move |[a, b]| {
            kind.rank(a).max(kind.rank(b)) ^ sign
        }),
        ["mul", "lo"] => map(operands, |[a, b]| a.wrapping_mul(b)),
        ["mul", "wide"] => map(operands, move |[a, b]| product(a, b)),
        ["mul", "hi"] => map(operands, move |[a, b]| high(a, b)),
        ["mad", "lo"] => map(operands, |[a, b, c]| a.wrapping_mul(b).wrapping_add(c)),
        ["mad", "wide"] => map(operands, move |[a, b, c]| product(a, b).wrapping_add(c)),
        // PTX leaves a division by zero unspecified, and idle threads hold anything.
        ["div"] => map(operands, move |[a, b]| {
            kind.exact(a).checked_div(kind.exact(b)).unwrap_or(-1) as u64
        }),
        ["rem"] => map(operands, move |[a, b]| {
            kind.exact(a).checked_rem(kind.exact(b)).unwrap_or(-1) as u64
        }),
        ["and"] => map(operands, |[a, b]| a & b),
        ["or"] => map(operands, |[a, b]| a | b),
        ["xor"] => map(operands, |[a, b]| a ^ b),
        ["not"] => map(operands, |[a]| !a),
        ["shl"] => map(operands, |[a, by]| a.unbounded_shl(by as u32)),
        ["shr"] if sign == 0 => map(operands, move |[a, by]| (a & mask).unbounded_shr(by as u32)),
        ["shr"] => map(operands, move |[a, by]| {
            (kind.extend(a) as i64).unbounded_shr(by as u32) as u64
        }),
        ["shf", "r", "wrap"] => map(operands, move |[a, b, by]| pair(a, b) >> (by & 31)),
        ["shf", "l", "wrap"] => map(operands, move |[a, b, by]| pair(a, b) << (by & 31) >> 32),
        ["popc"] => map(operands, move |[a]| (a & mask).count_ones().into()),
        ["clz"] => map(operands, move |[a]| zeros(a)),
        ["brev"] => map(operands, move |[a]| a.reverse_bits() >> (64 - bits)),
        ["bfind", "shiftamt"] if sign == 0 => map(operands, move |[a]| match a & mask {
            0 => u64::MAX,
            _ => zeros(a),
        }),
        ["bfe"] if sign == 0 => map(operands, move |[a, start, length]| {
            let (ones, start) = field(start, length);
            (a & mask).unbounded_shr(start) & ones
        }),
        ["bfi"] => map(operands, move |[a, b, start, length]| {
            let (ones, start) = field(start, length);
            b & !ones.unbounded_shl(start) | (a & ones).unbounded_shl(start)
        }),
        ["prmt"] => map(operands, move |[a, b, choice]| permute(pair(a, b), choice)),
        _ => unknown(),
    }
}

/// Each nibble of `choice` picks a byte, or with its top bit set, that byte's sign.
fn permute(bytes: u64, choice: u64) -> u64 {
    let pick = |place: usize| {
        let nibble = choice >> (4 * place);
        let byte = bytes.to_le_bytes()[nibble as usize & 7];
        match nibble & 8 {
            0 => byte,
            _ => (byte as i8 >> 7) as u8,
        }
    };
    u32::from_le_bytes(array::from_fn(pick)).into()
}

/// Computes for all of a warp, active or not, which lets the compiler use vector instructions.
fn map<const N: usize>(
    operands: &mut Operands,
    function: impl Fn([u64; N]) -> u64 + 'static,
) -> Result<Action> {
    let (result, inputs) = (operands.result(0)?, operands.inputs::<N>()?);
    Ok(Box::new(move |frame, threads| {
        let inputs = inputs.each_ref().map(|input| frame.read(input));
        let values = array::from_fn(|thread| function(inputs.map(|input| input[thread])));
        frame.write(result, threads, &values);
    }))
}

fn movement(kind: Type, operands: &mut Operands) -> Result<Action> {
    let width = |parts: usize| {
        ensure!(matches!(parts, 2 | 4), "a vector has 2 or 4 elements");
        Ok(kind.bits as usize / parts)
    };
    if let Operand::List(parts) = operands.get(0)? {
        let (width, parts) = (width(parts.len())?, operands.results(0)?);
        let whole = operands.source(1)?;
        return Ok(Box::new(move |frame, threads| {
            let whole = *frame.read(&whole);
            for (index, &part) in parts.iter().enumerate() {
                frame.write(part, threads, &whole.map(|value| value >> (index * width)));
            }
        }));
    }
    let result = operands.result(0)?;
    if let Operand::List(parts) = operands.get(1)? {
        let (width, parts) = (width(parts.len())?, operands.sources(1)?);
        return Ok(Box::new(move |frame, threads| {
            let mut whole = [0; WARP_SIZE];
            for part in parts.iter().rev() {
                for (whole, part) in whole.iter_mut().zip(frame.read(part)) {
                    *whole = *whole << width | part & ((1 << width) - 1);
                }
            }
            frame.write(result, threads, &whole);
        }));
    }
    // A variable's name stands for its address.
    let Address { base, offset } = operands.address(1)?;
    Ok(Box::new(move |frame, threads| {
        let values = frame.read(&base).map(|value| value.wrapping_add(offset));
        frame.write(result, threads, &values);
    }))
}

fn select(operands: &mut Operands) -> Result<Action> {
    let (result, condition) = (operands.result(0)?, operands.predicate(3)?);
    let choices = [operands.source(2)?, operands.source(1)?];
    Ok(Box::new(move |frame, threads| {
        let holds = frame.test(condition) as usize;
        let choices = choices.each_ref().map(|choice| frame.read(choice));
        let values = array::from_fn(|thread| choices[holds >> thread & 1][thread]);
        frame.write(result, threads, &values);
    }))
}

fn comparison(relation: &str, kind: Type, operands: &mut Operands) -> Result<Action> {
    match relation {
        "eq" => compare(kind, operands, u64::eq),
        "ne" => compare(kind, operands, u64::ne),
        "lt" | "lo" => compare(kind, operands, u64::lt),
        "le" | "ls" => compare(kind, operands, u64::le),
        "gt" | "hi" => compare(kind, operands, u64::gt),
        "ge" | "hs" => compare(kind, operands, u64::ge),
        _ => unknown(),
    }
}

fn compare(
    kind: Type,
    operands: &mut Operands,
    holds: impl Fn(&u64, &u64) -> bool + 'static,
) -> Result<Action> {
    let (result, [a, b]) = (operands.result(0)?, operands.inputs()?);
    Ok(Box::new(move |frame, threads| {
        let pairs = frame.read(&a).iter().zip(frame.read(&b));
        let answers = pairs.map(|(&a, &b)| holds(&kind.rank(a), &kind.rank(b)));
        let answers = answers.rfold(0, |all, answer| all << 1 | Threads::from(answer));
        frame.set(result, threads, answers);
    }))
}

fn logic(name: &str, operands: &mut Operands) -> Result<Action> {
    let function: fn(Threads, Threads) -> Threads = match name {
        "mov" => |a, _| a,
        "not" => |a, _| !a,
        "and" => |a, b| a & b,
        "or" => |a, b| a | b,
        "xor" => |a, b| a ^ b,
        _ => return unknown(),
    };
    let (result, a) = (operands.result(0)?, operands.predicate(1)?);
    let b = operands.predicate(operands.len() - 1)?;
    Ok(Box::new(move |frame, threads| {
        frame.set(result, threads, function(frame.test(a), frame.test(b)));
    }))
}
