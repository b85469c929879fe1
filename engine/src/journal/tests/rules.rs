//! What makes a record, under each file rule.

use super::*;

#[test]
fn each_write_is_one_record_even_if_it_spans_segments() {
    let (file, long) = (Fixture::new(SMALL, Records::Writes), "x".repeat(1500));
    for text in ["a\nb", "", &long, "c"] {
        file.write(FIRST, text);
    }
    assert_eq!(file.merge(), ["a\nb", &long, "c"]);
}

#[test]
fn a_partial_line_is_held_and_holds_up_no_other_writer() {
    let file = Fixture::new(SMALL, Records::Lines);
    file.write(FIRST, "one\ntwo\nthr");
    file.write(SECOND, "other\n");
    assert_eq!(file.merge(), ["one\ntwo\n", "other\n"]);
    file.write(FIRST, "ee\nfo");
    assert_eq!(file.merge(), ["three\n"]);
}

#[test]
fn closing_syncing_and_shutting_down_each_release_a_partial_line() {
    let releases: [fn(&Fixture); 4] = [
        |file| file.flush(FIRST).unwrap(),
        |file| file.journal.close(file.stream, FIRST.handle, NOW),
        |file| assert!(file.journal.seal_handle(file.stream, FIRST.handle, NOW)),
        |file| file.journal.shut(NOW),
    ];
    for release in releases {
        let file = Fixture::new(SMALL, Records::Lines);
        file.write(FIRST, "partial");
        file.flush(SECOND).unwrap();
        assert_eq!(file.merge(), NOTHING);
        release(&file);
        assert_eq!(file.merge(), ["partial"]);
    }
}

#[test]
fn a_bare_carriage_return_ends_a_line() {
    let file = Fixture::new(SMALL, Records::Lines);
    file.write(FIRST, "10%\r");
    file.write(FIRST, "20%\r30");
    assert_eq!(file.merge(), ["10%\r", "20%\r"]);
}

#[test]
fn a_crlf_that_two_writes_split_stays_whole() {
    let file = Fixture::new(SMALL, Records::Lines);
    file.write(FIRST, "one\r\ntwo\r");
    file.write(SECOND, "other\r\n");
    file.write(FIRST, "\n");
    assert_eq!(file.merge(), ["one\r\n", "other\r\n", "two\r\n"]);
}

#[test]
fn a_line_is_held_until_it_passes_one_mebibyte() {
    let (file, line) = (Fixture::new(LARGE, Records::Lines), "x".repeat(MAX_HELD_LINE as usize));
    file.write(FIRST, &line);
    assert_eq!(file.merge(), NOTHING);
    file.write(FIRST, "y");
    assert!(file.merge() == [line + "y"]);
}

#[test]
fn a_close_record_is_all_that_one_writer_wrote() {
    let file = Fixture::new(SMALL, Records::Close);
    for (source, text) in [(FIRST, "a\n"), (SECOND, "1\n"), (FIRST, "b\n"), (SECOND, "2\n")] {
        file.write(source, text);
    }
    assert_eq!(file.merge(), NOTHING);
    file.flush(SECOND).unwrap();
    file.flush(FIRST).unwrap();
    assert_eq!(file.merge(), ["1\n2\n", "a\nb\n"]);
}

#[test]
fn the_pieces_of_one_call_make_one_record() {
    let (file, call) = (Fixture::new(SMALL, Records::Writes), TestCall::default());
    file.piece(FIRST, "one ", false, call.likely()).unwrap();
    file.piece(FIRST, "two ", true, call.possible()).unwrap();
    assert_eq!(file.merge(), NOTHING);
    file.piece(FIRST, "three", true, More::No).unwrap();
    assert_eq!(file.merge(), ["one two three"]);
}

#[test]
fn a_cut_inquires_after_a_call_with_the_journal_unlocked() {
    struct Lagging(TestCall, Arc<Fixture>);
    impl Call for Lagging {
        fn has_returned(&self) -> bool {
            self.0.has_returned()
        }

        fn inquiry(&self) -> Option<Inquiry> {
            let (call, file) = (self.0.clone(), self.1.clone());
            Some(Box::new(move || {
                assert!(!file.journal.inner.is_locked());
                call.finish();
            }))
        }
    }
    let file = Arc::new(Fixture::new(SMALL, Records::Writes));
    let call = Lagging(TestCall::default(), file.clone());
    file.piece(FIRST, "one", false, More::Possible(Box::new(call))).unwrap();
    assert_eq!(file.merge(), ["one"]);
}

#[test]
fn a_call_ends_when_it_returns_or_the_next_one_starts() {
    let (file, call) = (Fixture::new(SMALL, Records::Writes), TestCall::default());
    file.piece(FIRST, "first", false, call.likely()).unwrap();
    file.piece(SECOND, "second", false, call.possible()).unwrap();
    assert_eq!(file.merge(), ["first"]);
    call.finish();
    assert_eq!(file.merge(), ["second"]);
}

#[test]
fn the_lines_of_a_split_call_stay_together() {
    let (file, call) = (Fixture::new(SMALL, Records::Lines), TestCall::default());
    file.piece(FIRST, "a\nb", false, call.likely()).unwrap();
    assert_eq!(file.merge(), NOTHING);
    file.piece(FIRST, "\nc", true, More::No).unwrap();
    assert_eq!(file.merge(), ["a\nb\n"]);
}

#[test]
fn a_write_that_the_journal_cannot_hold_leaves_no_fragment() {
    let file = Fixture::new(SMALL, Records::Writes);
    for len in [2000, 5000] {
        assert_eq!(errno(file.try_write(FIRST, &"x".repeat(len + 49))), Errno::FBIG);
    }
    assert_eq!(file.journal.usage().used_bytes, 0);
    file.write(FIRST, "next");
    assert_eq!(file.merge(), ["next"]);
}

#[test]
fn a_split_call_that_grows_too_long_is_dropped_whole_and_its_writer_told() {
    let (file, call) = (Fixture::new(SMALL, Records::Lines), TestCall::default());
    file.write(FIRST, "kept");
    file.piece(FIRST, &"x\n".repeat(500), false, call.likely()).unwrap();
    assert_eq!(errno(file.piece(FIRST, &"y\n".repeat(600), true, call.likely())), Errno::FBIG);
    assert_eq!(errno(file.try_write(FIRST, "the rest")), Errno::FBIG);
    file.write(FIRST, "\n");
    assert_eq!(file.merge(), ["kept\n"]);
}

#[test]
fn a_close_record_with_too_long_a_write_is_dropped_whole_and_its_close_fails() {
    let file = Fixture::new(SMALL, Records::Close);
    file.write(FIRST, &"x".repeat(1000));
    assert_eq!(errno(file.try_write(FIRST, &"y".repeat(2100))), Errno::FBIG);
    assert_eq!(errno(file.try_write(FIRST, "trailer")), Errno::FBIG);
    assert_eq!(file.flush(FIRST).unwrap_err().errno(), Errno::FBIG);
    assert_eq!((file.merge().len(), file.journal.usage().used_bytes), (0, 0));
}

#[test]
fn auto_holds_one_buffer_of_text_and_takes_a_second_for_lines() {
    let (file, buffer) =
        (Fixture::new(LARGE, Records::Auto), "four\n".repeat(820)[..4096].to_owned());
    let binary = buffer.replace('o', "\0");
    file.write(FIRST, &binary);
    file.write(FIRST, "no line");
    file.write(FIRST, &buffer);
    assert_eq!(file.merge(), [&binary, "no line"]);
    file.write(FIRST, "end");
    assert_eq!(file.merge(), [format!("{buffer}end")]);

    [buffer.as_str(), &buffer, "our\nfi"].into_iter().for_each(|text| file.write(FIRST, text));
    file.write(SECOND, "no line");
    assert_eq!(file.merge(), [&format!("{buffer}{}", &buffer[..4095]), "four\n", "no line"]);
}

#[test]
fn a_write_that_named_an_offset_is_merged_before_a_stretch_or_refused() {
    let Fixture { journal, stream, .. } = Fixture::new(SMALL, Records::Lines);
    let write = |stretches, text: &str| {
        let whole = Append::whole(Writer::default(), NOW, text.as_bytes());
        journal.append(stream, &mut Append { stretches, records: Records::Lines, ..whole })
    };
    write(Some(0), "half").unwrap();
    assert!(journal.stretch(stream, 0, NOW) && journal.stretch(stream, 0, NOW));
    assert_eq!(
        (write(Some(0), "late\n"), write(None, "plain\n")),
        (Err(Refusal::Stretched), Ok(()))
    );
    assert!(!journal.stretch(stream, 4, NOW), "a plain append holds up no edit");
}

#[test]
fn lines_cut_at_random_come_out_whole_and_in_each_writers_order() {
    for seed in 0..200 {
        let (file, mut rng) = (Fixture::new(SMALL, Records::Lines), fastrand::Rng::with_seed(seed));
        let texts = ["a", "b"].map(|letter| {
            (0..40)
                .map(|line| format!("{letter}{line}{}\n", letter.repeat(rng.usize(..30))))
                .collect::<String>()
        });
        let (mut rests, mut merged) = (texts.each_ref().map(String::as_str), String::new());
        while rests != ["", ""] {
            let writer = rng.usize(..2);
            let (piece, rest) = rests[writer].split_at(rng.usize(10..90).min(rests[writer].len()));
            match file.try_write([FIRST, SECOND][writer], piece) {
                Ok(()) => rests[writer] = rest,
                Err(Refusal::Full) => merged.extend(file.merge()),
                Err(refusal) => panic!("seed {seed}: {refusal:?}"),
            }
        }
        merged.extend(file.merge());
        let of = |letter| {
            merged.split_inclusive('\n').filter(|line| line.starts_with(letter)).collect::<String>()
        };
        assert_eq!([of('a'), of('b')], texts, "seed {seed}");
    }
}
