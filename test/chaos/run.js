// `npm run test:chaos [-- --short]`. The scenarios run one after another, and each file also runs on its own.
import './cache.test.js';
import './failover.test.js';
import './restart.test.js';
import './streams.test.js';
import './transport.test.js';
import './weights.test.js';
import './sessions.test.js';
import './training.test.js';
