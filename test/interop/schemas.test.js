// The schemas that pydantic writes. zod's are in test/worker/model/constraints.
import t from 'tap';
import { constraintsRig } from '../support/grammar-walks.js';
import { checkSchema } from '../support/schema-checks.js';
import { pythonModule } from './python.js';

const pydantic = pythonModule(t, 'pydantic_schemas');
const rig = await constraintsRig(t);
/** pydantic asks more of these than their schemas say, such as a scheme, or a sum that fits a timedelta. */
const STRICTER = ['url', 'duration', 'decimal', 'money', 'date', 'moment'];

t.test('each allows what pydantic writes and only what it reads, or has a way round', async (t) => {
  for (const [name, { schema, values }] of Object.entries(await pydantic('cases', {}))) {
    const texts = await checkSchema(t, rig, name, schema, values);
    if (!STRICTER.includes(name)) t.same(await pydantic('rejected', { name, texts }), [], `pydantic reads ${name}`);
  }
});
