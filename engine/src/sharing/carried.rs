//! The owner as the builder of the parts that tasks have carried to it.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::Result;
use crate::env::Env;
use crate::epoch::{Rows, Share};
use crate::format::envelope::Enveloped;
use crate::format::index::{Author, BatchBuilder, Entry};
use crate::stage::Zone;
use crate::wire::Reply;
use crate::wire::rounds::{Stretch, Stretches};

/// Makes a share of each stretch. Their bytes are staged with the frame, so they cost no sync.
pub async fn build_carried(env: &Env, mut order: Stretches) -> Result<Reply> {
    let reserved = env.stage.reserve(order.file, order.epoch, order.epoch);
    let (mut shares, mut fillings) = (Vec::new(), Vec::new());
    for stretch in std::mem::take(&mut order.stretches) {
        let (bytes, entry) = assemble(&mut order, &stretch);
        let filling = reserved.allocate(Zone::Data, stretch.offset, bytes).await;
        let filling = filling.inspect_err(|_| env.stage.discard(reserved.ticket))?;
        let (blocks, rows) = (vec![filling.block], Some(Rows::Inline(entry.encode().into())));
        shares.push(Share { blocks, rows, ..Share::default() });
        fillings.push(filling);
    }
    reserved.set_share(fillings.iter().map(|filling| filling.block).collect(), fillings);
    Ok(Reply::Built { ticket: Some(reserved.ticket), shares })
}

/// Takes a stretch's parts from the fronts of their runs.
fn assemble(order: &mut Stretches, stretch: &Stretch) -> (Bytes, Entry) {
    let (mut bytes, mut batch) = (Vec::new(), BatchBuilder::new(order.epoch, stretch.offset));
    let (mut origins, mut authors) = (Vec::new(), Vec::new());
    let (mut by_rank, mut by_run) = (BTreeMap::new(), BTreeMap::new());
    for &(number, len) in &stretch.parts {
        let run = &mut order.runs[number as usize];
        let author = *by_run.entry(number).or_insert_with(|| {
            let origin = *by_rank.entry(run.origin.rank).or_insert_with(|| {
                origins.push(run.origin.clone());
                origins.len() as u32 - 1
            });
            authors.push(Author { origin, writer: run.writer, late: false });
            authors.len() as u32 - 1
        });
        let part = run.bytes.split_to(len as usize);
        batch.push(author, order.wall_time, len, crc32fast::hash(&part));
        bytes.extend_from_slice(&part);
    }
    (bytes.into(), Entry::Batch(batch.finish(origins, authors)))
}
