import { Command } from 'commander';
import t from 'tap';
import { Supervisor } from '#cli/supervisor.js';
import { workerFlags } from '#cli/worker-flags.js';
import { until } from '../support/processes.js';
import { tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { workerClient } from '../support/worker-client.js';

const command = new Command();
for (const option of workerFlags) command.addOption(option);
const flags = ['--model', tinyCheckpoint(), '--threads', '1', '--max-num-seqs', '1'];
const options = { ...command.parse(flags, { from: 'user' }).opts(), host: '127.0.0.1', port: 0, logLevel: 'silent' };
const node = process.execPath;
t.afterEach(() => {
  process.execPath = node;
});

t.test('a worker that cannot be forked again is tried until it can', async (t) => {
  const warnings = [];
  const supervisor = new Supervisor({ warn: (fields) => warnings.push(fields) });
  t.teardown(() => supervisor.stop());
  let addresses;
  await supervisor.start([options], (announced) => {
    addresses = announced;
  });

  // Node reports the first of these failures by an event, and the second by throwing.
  const failures = { ENOENT: `${node}-missing`, ENOTDIR: `${node}/node` };
  for (const [code, path] of Object.entries(failures)) {
    process.execPath = path;
    for (const child of supervisor.children.keys()) child.kill('SIGKILL');
    await until(() => warnings.some(({ err }) => err?.code === code));
    t.same(addresses, []);
  }
  process.execPath = node;
  const address = await until(() => addresses[0]);
  t.equal(await workerClient(t, address.split(':')[1]).health(), 'SERVING');
});

t.test('a worker that cannot be forked at first says why', async (t) => {
  process.execPath = `${node}-missing`;
  await t.rejects(
    new Supervisor({}).start([options], () => {}),
    { code: 'ENOENT' },
  );
});
