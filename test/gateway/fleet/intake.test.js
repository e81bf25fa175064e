import { mkdirSync, readdirSync, readFileSync, renameSync, rmSync, utimesSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { Checkpoints } from '#gateway/fleet/checkpoints.js';
import { Intake } from '#gateway/fleet/intake.js';
import { TextCheck } from '#gateway/fleet/text-check.js';
import { findAdapterFiles, findWeightFiles } from '#gateway/fleet/weight-files.js';
import { temporaryFolder } from '../../support/tiny-checkpoint.js';

const SHARDS = ['a.safetensors', 'b.safetensors'];
const ADAPTER = ['adapter_config.json', 'adapter_model.safetensors'];

/** A trainer's folder at step 1, whose files hold their step's number. `take(meanwhile)` gives the copy's steps. */
function trainer(names) {
  const [root, kept] = [temporaryFolder(), temporaryFolder()];
  const folder = join(root, 'latest');
  const write = (name, step) => writeFileSync(join(folder, name), `${step}`);
  const replace = (name, step) => {
    writeFileSync(join(root, 'next'), `${step}`);
    renameSync(join(root, 'next'), join(folder, name));
  };
  const save = (step) => {
    mkdirSync(folder, { recursive: true });
    for (const name of names) write(name, step);
    for (const name of names) utimesSync(join(folder, name), step, step);
  };
  save(1);
  const take = async (meanwhile) => {
    const checkpoints = new Checkpoints(kept);
    const keep = checkpoints.keep.bind(checkpoints);
    // The trainer acts once the first file has been copied.
    checkpoints.keep = (files, ...rest) => {
      const interrupted = function* () {
        const [first, ...others] = files;
        yield first;
        meanwhile?.();
        yield* others;
      };
      return keep(interrupted(), ...rest);
    };
    const find = names === ADAPTER ? findAdapterFiles : findWeightFiles;
    const { digest } = await new Intake(new TextCheck({}, {})).take(checkpoints, folder, () => find(folder, [root]));
    return names.map((name) => Number(readFileSync(join(kept, digest, name))));
  };
  return { folder, kept, write, replace, save, take };
}

for (const names of [SHARDS, ADAPTER]) {
  t.test(`${names}: a folder that changes during the copy is refused`, async (t) => {
    const changes = {
      'replaced by renaming': ({ replace }) => names.map((name) => replace(name, 2)),
      'half renamed': ({ replace }) => replace(names[1], 2),
      'rewritten in place': ({ write }) => names.map((name) => write(name, 2)),
      'rewritten, with its size and time as they were': ({ write, folder }) => {
        write(names[1], 2);
        utimesSync(join(folder, names[1]), 1, 1);
      },
      'swapped for another folder': ({ folder, save }) => {
        renameSync(folder, `${folder}.old`);
        save(2);
      },
      deleted: ({ folder }) => rmSync(folder, { recursive: true }),
    };
    const all = Object.entries(changes).map(([how, change]) => ({ how, change, run: trainer(names) }));
    // File times are only as fine as the kernel's tick.
    await new Promise((resolve) => setTimeout(resolve, 20));
    for (const { how, change, run } of all) {
      await t.rejects(
        run.take(() => change(run)),
        { status: 400, message: /changed while|deleted during/ },
        how,
      );
      t.same(readdirSync(run.kept), []);
    }
  });

  t.test(`${names}: a save that has stopped half way is refused until it is whole`, async (t) => {
    const { take, replace, write, folder } = trainer(names);
    t.same(
      [await take(), await take()],
      [
        [1, 1],
        [1, 1],
      ],
    );
    replace(names[0], 2);
    await t.rejects(take(), { status: 400, message: `parts of two steps: ${names[0]} is new` });
    for (const unfinished of [`${names[1]}.tmp`, `.${names[1]}.Xy12ab`, '.tmpXy12ab']) {
      write(unfinished, 2);
      await t.rejects(take(), { status: 400, message: `still being saved: it has ${unfinished}` });
      rmSync(join(folder, unfinished));
    }
    replace(names[1], 2);
    t.same(await take(), [2, 2]);
  });
}

t.test('a frozen shard may be written again with the same bytes, and a new shard is noticed', async (t) => {
  const { take, write } = trainer(SHARDS);
  await take();
  write(SHARDS[0], 2);
  write(SHARDS[1], 1);
  t.same(await take(), [2, 1]);
  await t.rejects(
    take(() => write('c.safetensors', 2)),
    { status: 400, message: /c.safetensors changed while/ },
  );
});
