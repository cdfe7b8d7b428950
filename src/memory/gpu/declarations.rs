//! Our declarations of a vendor's interface, written as C.

/// C that compiles only if the header says the same.
#[derive(Default)]
pub struct Declarations(pub String);

impl Declarations {
    fn require(&mut self, condition: String) {
        self.0 += &format!("_Static_assert({condition}, \"{condition}\");\n");
    }

    pub fn size(&mut self, name: &str, size: usize) {
        self.require(format!("sizeof({name}) == {size}"));
    }

    pub fn field(&mut self, record: &str, field: &str, offset: usize, size: usize) {
        let field = field.trim_start_matches("r#");
        self.require(format!("offsetof({record}, {field}) == {offset}"));
        self.size(&format!("(({record} *)0)->{field}"), size);
    }

    pub fn constant(&mut self, name: &str, value: u64) {
        self.require(format!("{name} == {value}"));
    }

    pub fn function(&mut self, name: &str, arguments: &[&str], result: &str) {
        let arguments: Vec<_> = arguments.iter().map(|argument| c_type(argument)).collect();
        let arguments = if arguments.is_empty() {
            "void".into()
        } else {
            arguments.join(", ")
        };
        self.require(format!(
            "__builtin_types_compatible_p(__typeof__({name}), {} ({arguments}))",
            c_type(result)
        ));
    }
}

fn c_type(rust: &str) -> String {
    match rust.trim().split_once(char::is_whitespace) {
        Some(("*mut", target)) => format!("{} *", c_type(target)),
        Some(("*const", target)) => format!("{} const *", c_type(target)),
        _ => match rust.trim() {
            "usize" => "size_t",
            "u32" => "uint32_t",
            "u64" => "uint64_t",
            "c_uint" => "unsigned",
            "c_ulonglong" => "unsigned long long",
            other => other.trim_start_matches("c_"),
        }
        .into(),
    }
}
