use super::*;

/// `text` in every encoding and with every line ending that is read.
fn saved_forms(text: &str) -> Vec<Vec<u8>> {
    let mut forms = Vec::new();
    for ending in ["\n", "\r\n", "\r"] {
        let text = text.replace('\n', ending);
        let marked = format!("\u{feff}{text}");
        forms.push(marked.encode_utf16().flat_map(u16::to_le_bytes).collect());
        forms.push(marked.encode_utf16().flat_map(u16::to_be_bytes).collect());
        forms.extend([marked, text].map(String::into_bytes));
    }
    forms
}

fn split(bytes: &[u8], piece_bytes: usize, limit: usize) -> Vec<(u64, Option<String>)> {
    let mut splitter = Splitter::new(limit);
    let mut found = Vec::new();
    for piece in bytes.chunks(piece_bytes) {
        splitter.push(piece);
        found.extend(std::iter::from_fn(|| splitter.next_line()));
        assert!(splitter.buffer.len() <= limit + 8 + 2 * piece_bytes);
    }
    splitter.end();
    found.extend(std::iter::from_fn(|| splitter.next_line()));
    let pair = |line: Line| (line.number, line.text.ok());
    found.into_iter().map(pair).collect()
}

#[test]
fn a_document_reads_the_same_however_it_was_saved() {
    let text = "a = \"größe ਊ 🚀\"\n\nb = 2\n";
    for form in saved_forms(text) {
        assert_eq!(decode(&form).as_deref(), Ok(text));
    }
}

#[test]
fn lines_are_the_same_however_they_were_saved_and_cut() {
    let expected = [(2, "one ਊ"), (4, "🚀 two"), (5, "three")];
    let expected = expected.map(|(number, text)| (number, Some(text.to_owned())));
    for form in saved_forms("\n one ਊ\n \t\n🚀 two \nthree") {
        for piece_bytes in 1..=form.len() {
            assert_eq!(split(&form, piece_bytes, 20), expected);
        }
    }
}

#[test]
fn no_encoding_is_guessed_and_no_character_replaced() {
    let unmarked = Vec::from_iter("A=1".encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [
        &unmarked[..],
        b"caf\xe9",
        b"\xff\xfeA\0B",
        b"\xff\xfe\0\xd8A\0",
    ] {
        assert_eq!(decode(bytes), Err(not_text()));
        assert_eq!(split(bytes, 1, 20), [(1, None)]);
    }
    assert_eq!(decode("\u{fffd}".as_bytes()).unwrap(), "\u{fffd}");
}

#[test]
fn a_bad_line_spoils_only_itself() {
    let input = [b"1234\n".as_slice(), &[b'x'; 999], b"\ncaf\xe9\n12345\nend"].concat();
    let good = |number, text: &str| (number, Some(text.to_owned()));
    let expected = [
        good(1, "1234"),
        (2, None),
        (3, None),
        (4, None),
        good(5, "end"),
    ];
    assert_eq!(split(&input, 7, 4), expected);
}

#[test]
fn an_endless_input_is_refused_at_the_limit() {
    let error = read_file(Path::new("/dev/zero"), 1024).unwrap_err();
    assert!(error.0.ends_with("larger than the limit of 1 KiB"));
    let first = lines(std::io::repeat(b'x'), 1024).next().unwrap().unwrap();
    assert!(first.text.unwrap_err().0.contains("limit of 1 KiB"));
}

#[test]
fn any_bytes_give_the_same_lines_in_any_pieces() {
    let mut random = fastrand::Rng::with_seed(1);
    let alphabet = b"\0\n\r a\xff\xfe\xd8\xc3\xa9";
    for _ in 0..2000 {
        let length = random.usize(..40);
        let byte = |_| alphabet[random.usize(..alphabet.len())];
        let bytes: Vec<u8> = (0..length).map(byte).collect();
        assert_eq!(split(&bytes, random.usize(1..6), 6), split(&bytes, 64, 6));
    }
}
