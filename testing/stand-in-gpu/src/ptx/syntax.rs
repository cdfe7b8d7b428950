//! The grammar of PTX, as far as `nvcc` uses it for NCCL. Nothing here knows any opcode.

use anyhow::{Context, Result};
use nom::branch::alt;
use nom::bytes::complete::{tag, take_till, take_while1};
use nom::character::complete::{char, hex_digit1, i64, multispace1, u64};
use nom::combinator::{consumed, opt, recognize, verify};
use nom::multi::{many0_count, many1, separated_list0};
use nom::sequence::{delimited, preceded, terminated};
use nom::{IResult, Parser};

type Parsed<'a, T> = IResult<&'a str, T, ()>;

pub enum Statement<'a> {
    Label(&'a str),
    Declaration(Variable<'a>),
    Instruction(Instruction<'a>),
    /// Beyond this grammar, which matters only if a thread comes to it.
    Unknown(&'a str),
}

/// As in `@!%p1 ld.shared.v2.u32 {%r1, %r2}, [%r3+8];`
pub struct Instruction<'a> {
    pub text: &'a str,
    pub guard: Option<Operand<'a>>,
    /// Its name, then its modifiers.
    pub opcode: Vec<&'a str>,
    pub operands: Vec<Operand<'a>>,
}

pub enum Operand<'a> {
    Name(&'a str),
    /// A predicate's opposite.
    Not(&'a str),
    /// A float is given by its bits.
    Number(u64),
    Address(&'a str, i64),
    List(Vec<Operand<'a>>),
}

/// As in `.visible .global .align 8 .u64 table[2] = {first, second}`
pub struct Variable<'a> {
    /// Without their dots. The last is its type.
    pub directives: Vec<&'a str>,
    pub alignment: Option<usize>,
    pub name: &'a str,
    /// `None` for an array that does not say.
    pub count: Option<usize>,
    pub values: Vec<Operand<'a>>,
}

/// What comes before a function's body, or stands for one elsewhere.
pub struct Signature<'a> {
    pub directives: Vec<&'a str>,
    pub name: &'a str,
    pub parameters: Vec<Variable<'a>>,
    /// What follows the brace that opens its body, if it has one.
    pub body: Option<&'a str>,
}

impl Variable<'_> {
    pub fn is(&self, directive: &str) -> bool {
        self.directives.contains(&directive)
    }

    pub fn element_size(&self) -> Option<usize> {
        let bits: u8 = self.directives.last()?.get(1..)?.parse().ok()?;
        Some(usize::from(bits) / 8)
    }

    pub fn size(&self) -> Option<usize> {
        self.element_size()?.checked_mul(self.count?)
    }
}

/// Reads the declaration at the start of `text`.
pub fn variable(text: &str) -> Option<Variable<'_>> {
    let (_, variable) = terminated(declaration, mark(';')).parse(text).ok()?;
    Some(variable)
}

/// Reads the signature at the start of `text`.
pub fn signature(text: &str) -> Option<Signature<'_>> {
    let parameters = enclosed('(', declaration, ')');
    let hints = take_till(|c| c == '{' || c == ';');
    let mut parser = (many1(directive), name, parameters, hints);
    let (rest, (directives, name, parameters, _)) = parser.parse(text).ok()?;
    let is_function = directives.contains(&"func") || directives.contains(&"entry");
    is_function.then(|| Signature {
        directives,
        name,
        parameters,
        body: rest.strip_prefix('{'),
    })
}

/// Reads up to the brace that closes a body. Inner blocks are flattened.
pub fn body(mut text: &str) -> Result<Vec<Statement<'_>>> {
    let mut statements = Vec::new();
    let mut depth = 1;
    while depth > 0 {
        if let Ok((rest, brace)) = alt((mark('{'), mark('}'))).parse(text) {
            depth += if brace == '{' { 1 } else { -1 };
            text = rest;
        } else {
            let (rest, statement) = statement(text).ok().context("a function has no end")?;
            statements.extend(statement);
            text = rest;
        }
    }
    Ok(statements)
}

/// `None` for a directive that declares no single variable, such as a pragma.
fn statement(text: &str) -> Parsed<'_, Option<Statement<'_>>> {
    let unknown = terminated(take_till(|c| c == ';'), char(';'))
        .map(|text: &str| (!text.starts_with('.')).then_some(Statement::Unknown(text)));
    let known = alt((
        terminated(instruction, mark(';')).map(Statement::Instruction),
        terminated(name, mark(':')).map(Statement::Label),
        terminated(declaration, mark(';')).map(Statement::Declaration),
    ));
    preceded(blank, alt((known.map(Some), unknown))).parse(text)
}

fn instruction(text: &str) -> Parsed<'_, Instruction<'_>> {
    let guard = opt(preceded(char('@'), simple_operand));
    let opcode = preceded(blank, take_while1(|c| is_in_name(c) || c == ':'));
    let opcode = verify(opcode, |opcode: &str| {
        opcode.starts_with(char::is_lowercase)
    });
    let operands = separated_list0(mark(','), operand);
    consumed((guard, opcode, operands))
        .map(|(text, (guard, opcode, operands))| Instruction {
            text,
            guard,
            opcode: opcode.split('.').collect(),
            operands,
        })
        .parse(text)
}

fn operand(text: &str) -> Parsed<'_, Operand<'_>> {
    let offset = opt(preceded(mark('+'), i64));
    alt((
        simple_operand,
        delimited(mark('['), (name, offset), mark(']'))
            .map(|(base, offset)| Operand::Address(base, offset.unwrap_or(0))),
        enclosed('{', simple_operand, '}').map(Operand::List),
        enclosed('(', simple_operand, ')').map(Operand::List),
    ))
    .parse(text)
}

fn simple_operand(text: &str) -> Parsed<'_, Operand<'_>> {
    let hexadecimal = preceded(alt((tag("0x"), tag("0f"), tag("0d"))), hex_digit1)
        .map_res(|digits| u64::from_str_radix(digits, 16));
    let number = alt((hexadecimal, u64, i64.map(i64::cast_unsigned)));
    let forms = alt((
        terminated(number, opt(char('U'))).map(Operand::Number),
        preceded(char('!'), name).map(Operand::Not),
        name.map(Operand::Name),
    ));
    preceded(blank, forms).parse(text)
}

fn declaration(text: &str) -> Parsed<'_, Variable<'_>> {
    let (text, mut directives) = many1(directive).parse(text)?;
    let (text, aligned) = opt((preceded(blank, u64), many1(directive))).parse(text)?;
    let alignment = aligned.map(|(alignment, more)| {
        directives.extend(more);
        alignment as usize
    });
    let count = opt(delimited(char('['), opt(u64), char(']')));
    let values = opt(preceded(mark('='), operand));
    let (text, (name, count, values)) = (name, count, values).parse(text)?;
    let variable = Variable {
        directives,
        alignment,
        name,
        count: count.unwrap_or(Some(1)).map(|count| count as usize),
        values: match values {
            Some(Operand::List(values)) => values,
            single => Vec::from_iter(single),
        },
    };
    Ok((text, variable))
}

fn enclosed<'a, T>(
    open: char,
    item: fn(&'a str) -> Parsed<'a, T>,
    close: char,
) -> impl Parser<&'a str, Output = Vec<T>, Error = ()> {
    delimited(mark(open), separated_list0(mark(','), item), mark(close))
}

fn directive(text: &str) -> Parsed<'_, &str> {
    preceded(mark('.'), take_while1(is_in_name)).parse(text)
}

fn name(text: &str) -> Parsed<'_, &str> {
    let name = verify(take_while1(is_in_name), |name: &str| !name.starts_with('.'));
    preceded(blank, name).parse(text)
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '$' | '%' | '.')
}

fn mark<'a>(mark: char) -> impl Parser<&'a str, Output = char, Error = ()> {
    preceded(blank, char(mark))
}

fn blank(text: &str) -> Parsed<'_, usize> {
    let comment = recognize((tag("//"), take_till(|c| c == '\n')));
    many0_count(alt((multispace1, comment))).parse(text)
}
