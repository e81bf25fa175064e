// A program that was written against the last release finds every name that it used.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { gunzipSync } from 'node:zlib';
import t from 'tap';
import { scriptedGateway } from '../support/scripted-gateway.js';
import { FIXTURES, ROOT } from './release.js';
import { surfaceOf } from './surface.js';

const released = JSON.parse(gunzipSync(readFileSync(join(FIXTURES, '306120b/surface.json.gz'))));
const gateway = await scriptedGateway(t);
const [current, page] = await Promise.all([surfaceOf(ROOT, gateway), gateway.send('/ui')]);

t.ok(released.routes.includes('/v1/chat/completions post requestBody properties return_token_ids'));
t.equal(page.status, 200);
for (const [kind, names] of Object.entries(released)) {
  const present = new Set(current[kind]);
  t.same(
    names.filter((name) => !present.has(name)),
    [],
    `its ${kind} are all there`,
  );
}
