//! Reads the file name in a part's `Content-Disposition`, and undoes the escapes of the SDKs' HTTP clients.
//!
//! Both write a quote or a line break as `%XX`, and leave `%` as it is. Python's doubles a backslash, and
//! JavaScript's does not. The multipart parser knows none of this.

pub(super) fn file_name(disposition: &[u8]) -> Option<String> {
    let (_, mut rest) = str::from_utf8(disposition).ok()?.split_once(';')?;
    loop {
        let (key, after_key) = rest.split_once('=')?;
        let (value, after_value) = match after_key.trim_start().strip_prefix('"') {
            Some(quoted) => unquote(quoted)?,
            None => {
                let (token, after) = after_key.split_at(after_key.find(';').unwrap_or(after_key.len()));
                (token.trim().to_owned(), after)
            }
        };
        if key.trim().eq_ignore_ascii_case("filename") {
            return Some(decode_percents(value));
        }
        (_, rest) = after_value.split_once(';')?;
    }
}

/// The string up to its closing quote, and what follows that.
fn unquote(quoted: &str) -> Option<(String, &str)> {
    let mut value = String::new();
    let mut characters = quoted.chars();
    while let Some(character) = characters.next() {
        match character {
            '"' => return Some((value, characters.as_str())),
            '\\' => match characters.next() {
                Some(escaped @ ('\\' | '"')) => value.push(escaped),
                _ => break,
            },
            other => value.push(other),
        }
    }
    // Its backslashes make no sense as escapes, so they stand for themselves.
    quoted.split_once('"').map(|(value, rest)| (value.to_owned(), rest))
}

/// Only what the clients escape, so that a name such as `a%20b` stays as it is.
fn decode_percents(mut name: String) -> String {
    const ESCAPE: u8 = 0x1b;
    if name.contains('%') {
        for byte in (1..b' ').filter(|byte| *byte != ESCAPE).chain([b'"']) {
            name = name.replace(&format!("%{byte:02X}"), &char::from(byte).to_string());
        }
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_each_client_writes_them() {
        for (written, name) in [
            (r#""say %22hi%22%0A%20.txt""#, "say \"hi\"\n%20.txt"),
            (r#""say \"hi\"""#, "say \"hi\""),
            (r#""ends\\""#, r"ends\"),
            (r#""ends\""#, r"ends\"),
            (r#""a\b""#, r"a\b"),
            (r#""a; name=b"; size=1"#, "a; name=b"),
            ("plain ; size=1", "plain"),
        ] {
            let header = format!(r#"form-data; name="file"; filename={written}"#);
            assert_eq!(file_name(header.as_bytes()).as_deref(), Some(name), "{written}");
        }
        assert_eq!(file_name(br#"form-data; name="filename=a""#), None);
    }
}
