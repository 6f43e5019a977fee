-- Applies one process's credit to the fleet's quota, then pays the costs that it can,
-- in order. These are the rules of ratelimit.Elastic. It returns the balance before
-- the costs, and the capacity.
--
-- KEYS: the quota, and the process's receipt
-- ARGV: tokens, slot width and trickle in microseconds, the keys' lives in
--       milliseconds, this call's number, that of the last call whose answer arrived,
--       credit number, deposits, refunds, costs...

local SLOTS, MOST = 10, 2 ^ 40

-- read returns the numbers under key, false if there is no key, and nil if it is not ours.
local function read(key, tag, length)
  local value = run('GET', key)
  if not value then return false end
  if type(value) ~= 'string' or not string.match(value, '^' .. tag .. ' [ %d]+$') then return nil end
  local numbers = {}
  for number in string.gmatch(value, ' (%d+)') do numbers[#numbers + 1] = tonumber(number) end
  if #numbers == length then return numbers end
  return nil
end

local function write(key, tag, numbers, life)
  for i, number in ipairs(numbers) do numbers[i] = string.format('%d', number) end
  run('SET', key, tag .. ' ' .. table.concat(numbers, ' '), 'PX', life)
end

local state, receipt = read(KEYS[1], 'rqq1', 3 + SLOTS), read(KEYS[2], 'rqr2', 5)
if state == nil then return {-1, 1} end
if receipt == nil then return {-1, 2} end

-- A call that was sent again gets its first answer, and changes nothing.
local call, answered, credit = tonumber(ARGV[6]), tonumber(ARGV[7]), tonumber(ARGV[8])
receipt = receipt or {0, 0}
if call == receipt[1] then return {receipt[3], receipt[4]} end
if call < receipt[1] then return redis.error_reply('overtaken by a later call') end
local deposits, refunds = 0, 0
if credit > receipt[2] then deposits, refunds = tonumber(ARGV[9]), tonumber(ARGV[10]) end
-- If the answer to the previous call was lost, nobody got the tokens that it paid for.
if receipt[1] > answered then refunds = refunds + receipt[5] end

local tokens, width, trickle = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local time = run('TIME')
local now = tonumber(time[1]) * 1000000 + tonumber(time[2])
state = state or {tokens, now, now}
local balance, trickledAt, seenAt = state[1], state[2], state[3]
now = math.max(now, seenAt)

local steps = SLOTS
if width > 0 then steps = math.floor(now / width) - math.floor(seenAt / width) end
local saved, capacity = {}, tokens
for i = 1, SLOTS do
  saved[i] = i > steps and state[3 + i - steps] or 0
  capacity = capacity + saved[i]
end

local trickled = 0
if trickle > 0 then trickled = math.floor((now - trickledAt) / trickle) end
balance = math.min(balance + trickled + refunds, capacity)
if width > 0 then
  local raised = math.min(deposits, MOST - saved[1])
  saved[1], capacity = saved[1] + raised, capacity + raised
end
balance = math.min(balance + deposits, capacity)
-- A full quota saves up no part of a token.
trickledAt = (trickle == 0 or balance == capacity) and now or trickledAt + trickled * trickle

local before = balance
for i = 11, #ARGV do
  local cost = tonumber(ARGV[i])
  if cost <= balance then balance = balance - cost end
end

write(KEYS[1], 'rqq1', {balance, trickledAt, now, unpack(saved)}, ARGV[4])
write(KEYS[2], 'rqr2', {call, math.max(credit, receipt[2]), before, capacity, before - balance}, ARGV[5])
return {before, capacity}
