-- Counts the costs that fit in each of some windows, in order. This is the admission rule
-- of window.Counts, on the same stored form. It returns lines of text: the time, then the
-- value that it found for each window, or ! for someone else's data. Counts works out each
-- caller's decision from those.
--
-- KEYS: the receipt, then the windows
-- ARGV: the call's number, then for each window: its buckets, their width in
--       microseconds, its limit, the number of costs, the costs
-- A window of one bucket is weighted. Text becomes a number by + 0, which is a little
-- quicker than tonumber.

-- In milliseconds. This is twice go-redis's default ReadTimeout, after which that resends.
local RECEIPT_LIFE = '10000'

-- A call that was sent again gets its first answer, and changes nothing.
local receipt = run('GET', KEYS[1])
if receipt then
  local call, rest = string.match(tostring(receipt), '^rqa1 (%d+) ()')
  if not call then return '!' end
  if call == ARGV[1] then
    run('SET', KEYS[1], receipt, 'PX', RECEIPT_LIFE)
    return string.sub(receipt, rest)
  end
  if call + 0 > ARGV[1] + 0 then return redis.error_reply('overtaken by a later call') end
end

local time = run('TIME')
local now = time[1] * 1000000 + time[2]

-- slide returns the sum and the text of the earlier counts, some steps later.
local function slide(n, steps, current, past)
  local counts = {}
  for i = 1, steps - 1 do counts[i] = '0' end
  for count in string.gmatch(string.format('%d', current) .. past, '%d+') do
    if #counts < n then counts[#counts + 1] = count end
  end
  while counts[#counts] == '0' do counts[#counts] = nil end
  local sum, text = 0, ''
  for _, count in ipairs(counts) do
    sum, text = sum + count, text .. ' ' .. count
  end
  return sum, text
end

-- weigh returns count * overlap / width, rounded down. It takes one bit of count at a time
-- where the product is too large for Lua's numbers.
local function weigh(count, overlap, width)
  if count * overlap < 2 ^ 53 then return math.floor(count * overlap / width) end
  local weighed, rest = 0, 0
  for bit = 52, 0, -1 do
    rest = 2 * rest + math.floor(count / 2 ^ bit) % 2 * overlap
    weighed, rest = 2 * weighed + math.floor(rest / width), rest % width
  end
  return weighed
end

local counted = false

-- take decides one window, whose arguments are ARGV[first] to ARGV[last], and returns its line.
local function take(key, first, last)
  local found = run('GET', key)
  local bucket, current, earlier, past = 0, 0, 0, ''
  if found then
    if found == true then return '!' end
    bucket, current, earlier, past = string.match(found, '^rqw1 (%d+) (%d+) (%d+)([ %d]*)$')
    if not bucket then return '!' end
    bucket, current, earlier = bucket + 0, current + 0, earlier + 0
  end

  local n, width = ARGV[first] + 0, ARGV[first + 1] + 0
  local steps = (now - now % width) / width - bucket
  if steps > n then
    bucket, current, earlier, past = bucket + steps, 0, 0, ''
  elseif steps > 0 then
    earlier, past = slide(n, steps, current, past)
    bucket, current = bucket + steps, 0
  end

  local weighed, into = earlier, now - bucket * width
  if n == 1 and into > 0 then weighed = weigh(earlier, width - into, width) end

  local room, taken = ARGV[first + 2] - current - weighed, 0
  for i = first + 4, last do
    local cost = ARGV[i] + 0
    if taken + cost <= room then taken = taken + cost end
  end

  if taken > 0 then
    counted = true
    local value = string.format('rqw1 %d %d %d%s', bucket, current + taken, earlier, past)
    if found and steps <= 0 then
      run('SET', key, value, 'KEEPTTL')
    else
      run('SET', key, value, 'PX', string.format('%d', ((n + 1) * width - into) / 1000 + 2))
    end
  end
  return found or ''
end

local lines, first = {time[1] .. ' ' .. time[2]}, 2
for i = 2, #KEYS do
  local last = first + 3 + ARGV[first + 3]
  lines[i], first = take(KEYS[i], first, last), last + 1
end

local reply = table.concat(lines, '\n')
if counted then run('SET', KEYS[1], 'rqa1 ' .. ARGV[1] .. ' ' .. reply, 'PX', RECEIPT_LIFE) end
return reply
