// `npm run test:chaos [-- --short]`. The scenarios run one after another, and each file also runs on its own.
import './failover.test.js';
import './restart.test.js';
import './streams.test.js';
import './cache.test.js';
import './transport.test.js';
import './weights.test.js';
import './sessions.test.js';
import './training.test.js';
