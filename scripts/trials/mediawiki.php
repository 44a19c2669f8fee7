<?php
// MediaWiki's settings, with its object cache and its sessions in Redis.

$wgSitename = 'Trial';
$wgServer = 'http://127.0.0.1:' . getenv('TRIAL_WEB_PORT');
$wgScriptPath = '';
$wgUsePathInfo = false;
$wgSecretKey = 'only-for-the-trial';
$wgEnableEmail = false;
$wgPingback = false;
$wgShowExceptionDetails = true;
$wgCacheDirectory = getenv('TRIAL_FOLDER') . '/languages';

$wgDBtype = 'postgres';
$wgDBserver = '127.0.0.1';
$wgDBport = getenv('TRIAL_POSTGRES_PORT');
$wgDBname = 'shop';
$wgDBuser = 'app';
$wgDBmwschema = 'mediawiki';

$wgObjectCaches['redis'] = [
    'class' => 'RedisBagOStuff',
    'servers' => ['127.0.0.1:' . getenv('TRIAL_REDIS_PORT')],
];
$wgMainCacheType = $wgSessionCacheType = 'redis';
$wgEnableSidebarCache = true;

wfLoadSkin('Vector');
$wgDefaultSkin = 'vector';
