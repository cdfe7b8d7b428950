//! Has the C compiler compare every size, offset and constant with libibverbs' own header.

use std::io::Write;
use std::process::{Command, Stdio};

use braid_verbs::sys::{CONSTANTS, LAYOUTS, Layout};

fn c_type(name: &str) -> String {
    match name {
        "ibv_gid" => "union ibv_gid".into(),
        "ibv_send_wr_atomic" => "__typeof__(((struct ibv_send_wr *)0)->wr.atomic)".into(),
        _ => format!("struct {name}"),
    }
}

fn c_field(name: &str, field: &str) -> String {
    match (name, field) {
        ("ibv_send_wr", "remote_addr" | "rkey") => format!("wr.rdma.{field}"),
        _ => field.into(),
    }
}

fn conditions(layout: &Layout) -> Vec<String> {
    let c_type = c_type(layout.name);
    // This struct grew; ours must be big enough for whichever library fills it.
    let relation = if layout.name == "ibv_port_attr" {
        "<="
    } else {
        "=="
    };
    let mut conditions = vec![
        format!("sizeof({c_type}) {relation} {}", layout.size),
        format!("_Alignof({c_type}) == {}", layout.align),
    ];
    for (field, offset, size) in layout.fields {
        if !field.starts_with('_') {
            let field = c_field(layout.name, field);
            conditions.push(format!("offsetof({c_type}, {field}) == {offset}"));
            conditions.push(format!("sizeof((({c_type} *)0)->{field}) == {size}"));
        }
    }
    conditions
}

/// Compiles the conditions as static assertions; the error is what the compiler said.
fn compile(conditions: &[String]) -> Result<(), String> {
    let mut source = String::from("#include <infiniband/verbs.h>\n");
    for condition in conditions {
        source += &format!("_Static_assert({condition}, \"{condition}\");\n");
    }
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("this test needs a C compiler, `cc`, and libibverbs-dev");
    let mut stdin = compiler.stdin.take().unwrap();
    // Written from a thread, so that many errors cannot fill the other pipe and block both ends.
    let writer = std::thread::spawn(move || stdin.write_all(source.as_bytes()));
    let output = compiler.wait_with_output().unwrap();
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into_owned());
    }
    writer.join().unwrap().map_err(|error| error.to_string())
}

#[test]
fn structs_match_the_header() {
    let mut all: Vec<_> = LAYOUTS.iter().flat_map(conditions).collect();
    all.push(
        "offsetof(struct ibv_send_wr, wr.atomic) == offsetof(struct ibv_send_wr, wr.rdma)".into(),
    );
    compile(&all).unwrap_or_else(|errors| panic!("{errors}"));
}

#[test]
fn constants_match_the_header() {
    let all: Vec<_> = CONSTANTS
        .iter()
        .map(|(name, value)| format!("{name} == {value}"))
        .collect();
    compile(&all).unwrap_or_else(|errors| panic!("{errors}"));
}

#[test]
fn a_wrong_value_is_noticed() {
    let errors = compile(&["IBV_QPS_RTS == 0".into()]).unwrap_err();
    assert!(errors.contains("IBV_QPS_RTS == 0"), "{errors}");
}
