//! Reading Dockerfiles and expanding their words.

use forkling_sources::dockerfile::{
    Command, Copy, Dockerfile, Instruction, MountKind, Origin, RunFlags, Variables,
};

use crate::assert_fails;

const SAMPLE: &str = r#"ARG VERSION=3
FROM --platform=$BUILDPLATFORM python:${VERSION} AS Build
ENV A=1 B="two words" \
    C=$HOME/x
ENV OLD the rest
RUN echo a \
    && echo b
RUN ["echo", \
  "$A"]
FROM scratch
COPY --from=build --chown=$WHO:7 --chmod=640 ["a b", "*.txt", "/to/"]
EXPOSE 80
CMD serve --port $PORT
"#;

fn variables() -> Variables {
    [("HOME", "/h"), ("WHO", "ann"), ("EMPTY", "")].map(|(name, value)| (name.into(), value.into())).into()
}

fn instructions(text: &str) -> forkling_sources::Result<Vec<Instruction>> {
    let file = Dockerfile::parse(text.as_bytes())?;
    file.stages.iter().flat_map(|stage| &stage.steps).map(|step| file.expand(step, &variables())).collect()
}

fn env(pairs: &[(&str, &str)]) -> Instruction {
    Instruction::Env(pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect())
}

fn run(script: &str) -> Instruction {
    Instruction::Run(Command::Shell(script.into()), RunFlags::default())
}

#[test]
fn stages_and_steps_come_with_their_lines() {
    let file = Dockerfile::parse(SAMPLE.as_bytes()).unwrap();
    let base = |given: Variables| file.base(&file.stages[0], &file.global_args(&given).unwrap()).unwrap();
    assert_eq!([base([].into()), base([("VERSION".into(), "4".into())].into())], ["python:3", "python:4"]);
    assert_eq!(["BUILD", "0", "1"].map(|name| file.stage(name, 1)), [Some(0), Some(0), None]);
    assert_eq!(file.stages[0].steps.iter().map(|step| step.line).collect::<Vec<_>>(), [3, 5, 6, 8]);
    assert_eq!(file.stages[0].steps[2].text, "RUN echo a && echo b");
    let copy = Copy {
        sources: vec!["a b".into(), "*.txt".into()],
        destination: "/to/".into(),
        from: Some("build".into()),
        chown: Some("ann:7".into()),
        chmod: Some("640".into()),
        ..Copy::default()
    };
    let expected = [
        env(&[("A", "1"), ("B", "two words"), ("C", "/h/x")]),
        env(&[("OLD", "the rest")]),
        run("echo a     && echo b"),
        Instruction::Run(Command::Exec(vec!["echo".into(), "$A".into()]), RunFlags::default()),
        Instruction::Copy(copy),
        Instruction::NoEffect,
        Instruction::Cmd(Command::Shell("serve --port $PORT".into())),
    ];
    assert_eq!(instructions(SAMPLE).unwrap(), expected);
}

#[test]
fn files_as_people_save_them_mean_the_same() {
    for variant in [
        format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n")),
        ["RUN", "ENV", "FROM", "AS", "COPY"]
            .iter()
            .fold(SAMPLE.to_owned(), |text, word| text.replace(word, &word.to_lowercase())),
        SAMPLE.replace('\n', " \t\n"),
        SAMPLE.replace("\\\n", "\\\n\n  # a note \\\n \n"),
        SAMPLE.replace("\nRUN ", "\n\n# né\n\tRUN\t").trim_end().to_owned(),
        format!("\u{feff}# syntax=docker/dockerfile:1\n# escape=`\n{}", SAMPLE.replace('\\', "`")),
    ] {
        assert_eq!(instructions(&variant).unwrap(), instructions(SAMPLE).unwrap(), "{variant}");
    }
}

#[test]
fn here_documents_are_not_taken_for_instructions() {
    let text = "FROM a\nRUN <<END\ncd é\n# kept\nEND\nRUN cat <<-'A' >a && cat << B\n\tFROM x\n\tA\nb \\\nB\n\
        RUN echo '<<no' $((1 << 2))\nCOPY <<note /\n\"$WHO\" \\$x\nnote\nRUN <<END\n#!/bin/cat\nEND";
    let all = instructions(text).unwrap();
    let expected =
        ["cd é\n# kept\n", "cat <<-'A' >a && cat << B\n\tFROM x\n\tA\nb \\\nB\n", "echo '<<no' $((1 << 2))"];
    assert_eq!(all[..3], expected.map(run));
    let [Instruction::Copy(copy), Instruction::Run(script, _)] = &all[3..] else { panic!("{all:?}") };
    assert_eq!((&*copy.inline[0].name, &*copy.inline[0].contents), ("note", "\"ann\" $x\n"));
    assert_eq!(script.argv(&[]).last().unwrap(), "#!/bin/cat\n");
    assert_fails(instructions(&format!("{text}\nFETCH x")), "line 18: ");
}

#[test]
fn words_expand_as_in_docker() {
    for (word, expected) in [
        ("$WHO-${WHO}x$NONE", "ann-annx"),
        (r#"'$WHO'"$WHO 'x' \" \n"\$WHO\ $"#, r#"$WHOann 'x' " \n$WHO $"#),
        ("${NONE:-${WHO}s}${EMPTY:-a}${EMPTY-b}${WHO:-c}", "annsaann"),
        ("${NONE:+a}${EMPTY:+b}${EMPTY+c}${WHO:+d}", "cd"),
        ("${WHO%n}-${WHO%%n*}-${WHO%n*}-${WHO#?}-${WHO##*n}-${WHO#*n}-${NONE#a}", "an-a-an-nn--n-"),
        ("${WHO/n/$HOME}-${WHO//n/.}-${WHO/n}-${WHO//./x}-${HOME#/}-${WHO%'*'}", "a/hn-a..-an-ann-h-ann"),
    ] {
        assert_eq!(instructions(&format!("FROM a\nENV V={word}")).unwrap(), [env(&[("V", expected)])]);
    }
}

#[test]
fn mounts_have_dockers_defaults() {
    let text = "FROM a\nRUN --mount=target=/b --mount=type=cache,dst=$HOME,uid=7,sharing=locked \\\n\
        --mount=type=secret,id=key --mount=type=ssh --mount=type=tmpfs,target=t,size=2m --network=none make";
    let [Instruction::Run(command, flags)] = &instructions(text).unwrap()[..] else { panic!() };
    assert_eq!((command, flags.is_offline), (&Command::Shell("make".into()), true));
    let mounts = flags.parsed_mounts().into_iter();
    assert_eq!(
        Vec::from_iter(mounts.map(|it| (it.kind, it.target.unwrap(), it.read_only, it.owner, it.mode))),
        [
            (MountKind::Bind(Origin { from: None, source: ".".into() }), "/b".into(), true, None, None),
            (MountKind::Cache { id: "/h".into(), seed: None }, "/h".into(), false, Some((7, 0)), Some(0o755)),
            (
                MountKind::Secret { id: "key".into(), env: None, required: false },
                "/run/secrets/key".into(),
                true,
                Some((0, 0)),
                Some(0o400)
            ),
            (MountKind::Memory { bytes: Some(2 << 20) }, "t".into(), false, None, None),
        ]
    );
}

#[test]
fn what_cannot_be_built_is_refused_with_its_line() {
    for (step, reason) in [
        ("FETCH x", "FETCH"),
        ("ONBUILD RUN x", "ONBUILD is not supported"),
        ("RUN --mount=type=cache x", "needs a target"),
        ("RUN --mount=type=$WHO,target=/a x", "not ann"),
        ("RUN --mount=type=tmpfs,target=/a,uid=1 x", "no option uid"),
        ("RUN --mount=type=ssh,required x", "no SSH agent"),
        ("RUN --network=bridge x", "not bridge"),
        ("RUN --device=gpu x", "RUN --device is not supported"),
        ("COPY --chmod=u+q a b", "a mode such as"),
        ("COPY a", "two arguments"),
        ("COPY https://example.test/a /a", "use ADD"),
        ("ADD https://example.test/a.git#main /a", "RUN step"),
        ("ADD --checksum=md5:1 https://example.test/a /a", "--checksum"),
        ("ENV A", "needs a value"),
        ("ENV A=1 B", "NAME=VALUE"),
        ("ENV A=\"open", "closing \""),
        ("ENV A=${WHO^^}", "not supported"),
        ("WORKDIR $NONE", "empty"),
        ("RUN cat <<END", "no line END"),
        ("FROM b AS ONE", "line 1 has this name"),
    ] {
        let text = format!("FROM a AS one\r\n\r\n{step}\r\n");
        assert_fails(instructions(&text), "line 3: ");
        assert_fails(instructions(&text), reason);
    }
    assert_fails(instructions("# note\nRUN x"), "line 2: ");
    assert_fails(instructions(""), "FROM");
    assert_fails(instructions("F\0R\0O\0M\0"), "UTF-8");
    let file = Dockerfile::parse(b"FROM --platform=linux/arm64 a").unwrap();
    assert_fails(file.base(&file.stages[0], &variables()), "line 1: sandboxes are linux/amd64");
}
