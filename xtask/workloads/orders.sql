-- Loads, indexes, joins and rewrites a small shop's orders.
DROP TABLE IF EXISTS orders;
CREATE TABLE orders (id INTEGER PRIMARY KEY, customer TEXT, item TEXT, cents INTEGER);
WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 200000)
INSERT INTO orders SELECT n, printf('customer %d', n * 7919 % 20011), printf('item %x', n * 31 % 5003), n % 9973 FROM numbers;
CREATE INDEX by_customer ON orders (customer);
SELECT count(*) FROM (SELECT item, group_concat(upper(customer)) FROM orders GROUP BY item);
SELECT sum(b.cents) FROM orders a JOIN orders b USING (customer) WHERE a.id % 10 = 0;
UPDATE orders SET item = replace(item, 'item', 'article') WHERE cents % 2 = 0;
SELECT count(DISTINCT item || customer) FROM orders;
